// The form: what it asks the server, and what its controls do.

const $ = (id) => document.getElementById(id);
const chatting = () => $("form").elements.mode.value === "chat";
const calling = () => chatting() && !!$("tool_choice").value;
const EXPECTS = { regex: "Pattern, in Python's syntax", schema: "Schema", choice: "Choices, one a line", grammar: "Grammar, in Lark" };
const NO_CHAT = "This model has no chat template, so it cannot chat. Use Completion: it goes on from your prompt.";
const ROUTES = { embed: "/v1/embeddings", rerank: "/v1/rerank" };

// Each mode keeps its own text while the other is shown.
let shelved = { prompt: "", turns: [] };
let messages = [];
let info, running;

async function findModel(signal) {
  info = await (await call("info", undefined, signal)).json();
  const adapters = info.adapters ?? [], picked = $("adapter").value;
  $("model").textContent = info.model;
  $("adapter").replaceChildren(new Option("None", ""), ...adapters.map((name) => new Option(name, name, false, name === picked)));
  $("adapters").hidden = !adapters.length;
  if (ROUTES[info.task]) {
    $("notice").textContent = `This model does not write text. It serves ${ROUTES[info.task]}, which the API page lets you try.`;
  } else {
    $("notice").textContent = info.chat_template === false ? NO_CHAT : "";
  }
  if (chatting() && info.chat_template === false) {
    const typed = untouched() ? "" : $("prompt").value;
    $("form").elements.mode.value = "completion";
    changeMode();
    if (typed) $("prompt").value = typed;
  }
}

// Chromium gives no place for an unexpected token. The shortest start of the text that has one ends with it.
function parseJson(box, name) {
  const text = $(box).value;
  const fault = (end) => { try { JSON.parse(text.slice(0, end)); return ""; } catch (error) { return error.message; } };
  let problem = fault(text.length);
  if (!problem) return JSON.parse(text);
  const [unplaced] = /^Unexpected (token '.+?'|end)/s.exec(problem) ?? [];
  if (unplaced) {
    let end = 0;
    while (end < text.length && !fault(end + 1).startsWith("Unexpected token")) end++;
    const lines = text.slice(0, end).split("\n");
    problem = `${unplaced} at line ${lines.length}, column ${lines.at(-1).length + 1}.`;
  }
  throw Object.assign(new Error(`${name}: ${problem}`), { box });
}

function constraint() {
  const kind = $("kind").value, value = $("pattern").value.replace(/\n+$/, "");
  if (kind && !value) throw new Error("Constraint: the box is empty. Fill it in, or choose None.");
  if (kind === "regex") return { regex: value };
  if (kind === "choice") return { structured_outputs: { choice: value.split("\n").filter(Boolean) } };
  if (kind === "grammar") return { structured_outputs: { grammar: value } };
  if (kind !== "schema") return {};
  return { response_format: { type: "json_schema", json_schema: { name: "answer", schema: parseJson("pattern", "JSON schema") } } };
}

// The calls of the model's last turn that have no result yet. The user plays the tools.
function openCalls() {
  const last = messages.findLastIndex(({ role }) => role === "assistant");
  return chatting() ? (messages[last]?.tool_calls ?? []).slice(messages.length - last - 1) : [];
}

function newMessage() {
  const [open] = openCalls(), content = $("prompt").value;
  return open ? { role: "tool", tool_call_id: open.id, content } : { role: "user", content };
}

// The path and body for what the form now says. With no new message, a chat repeats its last question.
function request() {
  const body = { model: $("adapter").value || info?.model }, text = $("prompt").value;
  if (chatting()) {
    const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
    body.messages = [...system, ...(text || !messages.length ? [...messages, newMessage()] : messages.slice(0, -1))];
    if ($("reasoning_effort").value) body.reasoning_effort = $("reasoning_effort").value;
  } else {
    body.prompt = text;
  }
  if (calling()) {
    body.tools = parseJson("tools", "Tools");
    // A call is required of a question. Were it required of a tool's result too, the model could never answer.
    const answered = body.messages.at(-1).role === "tool";
    body.tool_choice = answered && $("tool_choice").value === "required" ? "none" : $("tool_choice").value;
  }
  for (const input of document.querySelectorAll("[type=number]")) {
    if (input.value) body[input.id] = input.valueAsNumber;
  }
  const stops = $("stops").value.split("\n").filter(Boolean).map((stop) => stop.replaceAll("\\n", "\n"));
  if (stops.length) body.stop = stops;
  if ($("kind").value || body.tool_choice === "required") body.finish_match = true;
  return [chatting() ? "v1/chat/completions" : "v1/completions", { ...body, ...constraint() }];
}

async function generate(signal) {
  if (!info) await findModel(signal);
  const chat = chatting(), asked = $("prompt").value, output = $("output");
  if (chat && !asked.trim()) throw new Error(`${$("asks").textContent}: type one first.`);
  const post = () => {
    messages.push(newMessage());
    addTurn(messages.at(-1).role, asked);
    if ($("prompt").value === asked) $("prompt").value = "";
  };
  if (openCalls().length > 1) {
    post();
    return "The next call needs its result too.";
  }
  const [path, body] = request(), measure = meter();
  const response = await call(path, { ...body, stream: true, logprobs: chat ? true : 0 }, signal);
  const reply = { role: "assistant", content: "" };
  if (chat) {
    post();
    messages.push(reply);
  } else {
    output.replaceChildren();
  }
  const turn = addTurn(chat && "assistant"), write = writer(turn, reply);
  if (!chat) append(turn, "span", "given", asked);
  output.scrollTop = output.scrollHeight;
  let ending = "";
  for await (const { choices: [choice], warnings } of events(response)) {
    for (const warning of warnings ?? []) append($("warnings"), "li", "", `Warning: ${warning}`);
    if (!choice) continue;
    const tokens = tokensOf(choice), following = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    if (choice.finish_reason) ending = choice.finish_reason === "length" ? "Reached the token limit." : "Finished.";
    if (choice.steered) ending += " Steered to a match, to fit the token limit.";
    if (choice.finish_reason && body.temperature !== 0) ending += ` Seed ${choice.seed}.`;
    write(choice, tokens);
    measure(tokens.length);
    if (following) output.scrollTop = output.scrollHeight;
  }
  return ending;
}

function clearErrors() {
  for (const id of ["error", "where", "warnings"]) $(id).replaceChildren();
}

// Runs an action, and shows what it returns or what it throws.
async function report(action) {
  clearErrors();
  try {
    $("status").textContent = await action();
  } catch (error) {
    const stopped = error.name === "AbortError";
    $("status").textContent = stopped ? "Stopped." : "";
    if (stopped) return;
    $("error").textContent = error instanceof TypeError ? `Cannot reach the server (${error.message}).` : error.message;
    const box = error.box ?? (["regex", "structured_outputs"].includes(error.param) && "pattern");
    if (box) pointAt($(box).value, error.message);
  }
}

function refresh() {
  const kind = $("kind").value, [open] = openCalls();
  $("asks").textContent = open ? `Result of ${open.function.name}` : chatting() ? "Message" : "Prompt";
  for (const each of document.querySelectorAll(".chat")) each.hidden = !chatting();
  $("constraint").hidden = !kind;
  $("expects").textContent = EXPECTS[kind];
  $("pattern").placeholder = EXAMPLES[kind].value;
  $("toolbox").hidden = !calling();
  $("modes").disabled = !!running;
  // Not `disabled`, which would throw the keyboard's focus off the button just pressed.
  $("run").ariaDisabled = $("clear").ariaDisabled = $("example").ariaDisabled = $("output").ariaBusy = !!running;
  $("stop").ariaDisabled = !running;
}

function clear() {
  if (chatting()) messages = [];
  $("output").replaceChildren();
  meter();
  refresh();
}

// Whether all the text in view is the page's own, which an example may replace unasked.
function untouched() {
  const own = Object.values(EXAMPLES).flatMap(Object.values);
  const asked = chatting() ? messages.filter(({ role }) => role !== "assistant").map(({ content }) => content) : [];
  return [$("prompt").value, $("pattern").value, ...asked].every((text) => !text || own.includes(text));
}

function showExample() {
  const kind = $("kind").value, example = EXAMPLES[kind || (calling() ? "tools" : "")];
  $("prompt").value = chatting() ? example.chat : example.completion;
  if (kind) $("pattern").value = example.value;
  clear();
}

function offerExample() {
  if (running) return refresh();
  if (untouched()) showExample();
  else if (Object.values(EXAMPLES).some(({ value }) => value === $("pattern").value)) $("pattern").value = "";
  clearErrors();
  refresh();
}

function changeMode() {
  const shown = { prompt: $("prompt").value, turns: [...$("output").children] };
  $("prompt").value = shelved.prompt;
  $("output").replaceChildren(...shelved.turns);
  shelved = shown;
  if (!$("output").children.length && untouched()) showExample();
  clearErrors();
  meter();
  refresh();
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  $("status").textContent = "Running…";
  $("curl").hidden = true;
  refresh();
  await report(() => generate(running.signal));
  running.abort();
  running = undefined;
  refresh();
};

$("stop").onclick = () => running?.abort();

$("clear").onclick = () => running || report(() => {
  clear();
  return "Cleared.";
});

$("example").onclick = () => running || report(() => {
  showExample();
  return "Press Run to try it.";
});

$("copy").onclick = () => $("form").reportValidity() && report(async () => {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`, [path, body] = request();
  $("curl").value = [
    `curl ${quote(new URL(path, location.href).href)} -H 'Content-Type: application/json'`,
    // Commands get pasted into chats and tickets, so the key itself stays out.
    ...($("key").value.trim() ? ['-H "Authorization: Bearer $TOKENLOOM_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
  $("curl").hidden = false;
  try {
    await navigator.clipboard.writeText($("curl").value);
    return "Copied.";
  } catch { // browsers lend the clipboard only to HTTPS and localhost
    $("curl").select();
    return "Press Ctrl+C to copy the command.";
  }
});

$("modes").onchange = () => {
  if (info?.chat_template !== false) return changeMode();
  $("form").elements.mode.value = "completion";
  $("status").textContent = "Chat needs a chat template.";
  $("prompt").focus();
};

$("kind").onchange = $("tool_choice").onchange = offerExample;
// A failure here is shown by the first run, which asks again.
$("key").onchange = () => findModel().catch(() => {});

document.onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $("form").requestSubmit();
  }
};

$("tools").value = EXAMPLES.tools.value;
showExample();
$("key").onchange();

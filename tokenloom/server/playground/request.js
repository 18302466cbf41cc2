// What the session asks of the server.

const PATHS = { chat: "v1/chat/completions", completion: "v1/completions", embed: "v1/embeddings", rerank: "v1/rerank" };
const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];

const randomSeed = () => Math.floor(Math.random() * 2 ** 31);
const linesOf = (text) => text.split("\n").filter((line) => line.trim());
const calling = () => session.mode === "chat" && !!session.fields.tool_choice;
const mistake = (box, problem) => Object.assign(new Error(problem), { box });

// The page draws the seed, so that an answer has one before it ends, and a copied command has the same.
let nextSeed = randomSeed();

// Chromium gives no place for an unexpected token. The shortest start of the text that has one ends with it.
function typedJson(box, text) {
  const fault = (end) => { try { JSON.parse(text.slice(0, end)); return ""; } catch (error) { return error.message; } };
  let problem = fault(text.length);
  if (!problem) return new Typed(text);
  const [unplaced] = /^Unexpected (token '.+?'|end)/s.exec(problem) ?? [];
  if (unplaced) {
    let end = 0;
    while (end < text.length && !fault(end + 1).startsWith("Unexpected token")) end++;
    const lines = text.slice(0, end).split("\n");
    problem = `${unplaced} at line ${lines.length}, column ${lines.at(-1).length + 1}.`;
  }
  throw mistake(box, problem);
}

function constraint() {
  const { kind } = session.fields, value = (session.patterns[kind] ?? "").replace(/\n+$/, "");
  if (kind && !value) throw mistake("pattern", "the box is empty. Fill it in, or choose None.");
  if (kind === "regex") return { regex: value };
  if (kind === "choice") return { structured_outputs: { choice: value.split("\n").filter(Boolean) } };
  if (kind === "grammar") return { structured_outputs: { grammar: value } };
  if (kind !== "schema") return {};
  return { response_format: { type: "json_schema", json_schema: { name: "answer", schema: typedJson("pattern", value) } } };
}

// Only an answer that ended with its calls has made them.
const madeCalls = (turn) => turn?.finish === "tool_calls" ? turn.calls : [];

// The calls of the model's last turn that have no result yet. The user plays the tools.
function openCalls() {
  const { turns } = session, last = turns.findLastIndex(({ role }) => role === "assistant");
  return madeCalls(turns[last]).slice(turns.length - last - 1);
}

// What the boxes hold, as a turn of a chat. Undefined if they hold nothing.
function typedTurn() {
  const [open] = openCalls(), asked = session.fields.prompt, pictures = [...session.attached];
  if (!asked.trim() && !pictures.length) return undefined;
  return { role: open ? "tool" : "user", asked, pictures, call: open };
}

// The turns that the last answer was made from.
const questionTurns = () => session.turns.slice(0, session.turns.findLastIndex(({ role }) => role !== "assistant") + 1);

// None for an answer that was stopped before it said anything.
async function messagesOf(turn) {
  const { role, asked, text, reasoning, pictures, call } = turn, calls = madeCalls(turn);
  if (role === "assistant") {
    const tool_calls = calls.length ? calls.map(({ id, ...called }) => ({ id, type: "function", function: called })) : undefined;
    return text || tool_calls ? [{ role, content: text, reasoning_content: reasoning || undefined, tool_calls }] : [];
  }
  const urls = await Promise.all(pictures.map(pictureUrl));
  if (!urls.every(Boolean)) throw new Error("The browser no longer has a picture of this chat. Edit its message.");
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), ...(asked ? [{ type: "text", text: asked }] : [])];
  return [{ role, tool_call_id: call?.id, content: urls.length ? parts : asked }];
}

async function chatFields(turns) {
  const { system, reasoning_effort, tools, tool_choice } = session.fields;
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...(await Promise.all(turns.map(messagesOf))).flat()];
  const body = { messages, reasoning_effort: reasoning_effort || undefined };
  if (!calling()) return body;
  // A call is required of a question. Were it required of a tool's result too, the model could never answer.
  const answered = turns.at(-1).role === "tool" && tool_choice === "required";
  return { ...body, tools: typedJson("tools", tools), tool_choice: answered ? "none" : tool_choice };
}

// The body for the session as it now is. A chat answers `turns`.
async function requestBody(turns, seed) {
  const { mode, fields } = session, model = chosenName() || undefined;
  if (!LIMITS[mode]) {
    const texts = linesOf(fields.prompt), truncate = fields.truncate || undefined;
    if (mode === "rerank" && !fields.query.trim()) throw mistake("query", "type one first.");
    if (!texts.length) throw mistake("prompt", "type some first.");
    return mode === "embed" ? { model, input: texts, truncate } : { model, query: fields.query, documents: texts, truncate };
  }
  const body = { model, ...(mode === "chat" ? await chatFields(turns) : { prompt: fields.prompt, max_tokens: -1 }) };
  for (const name of NUMBERS.filter((each) => fields[each])) body[name] = Number(fields[name]);
  if (body.temperature !== 0) body.seed ??= seed;
  const stops = fields.stops.split("\n").filter(Boolean).map((stop) => stop.replaceAll("\\n", "\n"));
  if (stops.length) body.stop = stops;
  if (fields.kind || body.tool_choice === "required") body.finish_match = true;
  return { ...body, ...constraint() };
}

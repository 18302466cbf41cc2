// Keeping the form and the session in step, and going from one session to another.

const EXPECTS = { regex: "Pattern, in Python's syntax", schema: "Schema", choice: "Choices, one a line", grammar: "Grammar, in Lark" };
const ASKS = { chat: "Message", completion: "Prompt", embed: "Texts, one a line", rerank: "Documents, one a line" };
const HINTS = {
  chat: "Ask anything. Chats and their settings are kept in this browser.",
  completion: "The model goes on from your prompt, with no chat template.",
  embed: "Each text becomes a vector. Run shows how alike they are.",
  rerank: "Run puts the documents in order, by how well they answer the query.",
};
const KEPT = [...document.querySelectorAll(".kept")];
const valueName = (control) => control.type === "checkbox" ? "checked" : "value";

function showFields() {
  for (const control of KEPT) {
    const name = valueName(control), value = session.fields[control.id] ??= control[name];
    if (control[name] !== value) control[name] = value;
  }
  $("pattern").value = session.patterns[session.fields.kind] ?? "";
  showPictures($("attached"), session.attached, detach);
  refresh();
}

// Each kind of constraint keeps its own text.
function readField(control) {
  if (control.id === "pattern") session.patterns[session.fields.kind] = control.value;
  else if (KEPT.includes(control)) session.fields[control.id] = control[valueName(control)];
  else return;
  saveSession();
}

function refresh() {
  const { mode, fields: { kind, shaded } } = session, [open] = openCalls(), modes = info ? modesOf(info) : MODES.generate;
  for (const each of document.querySelectorAll("[data-modes]")) each.hidden = !each.dataset.modes.split(" ").includes(mode);
  for (const radio of $("form").elements.mode) {
    radio.checked = radio.value === mode;
    radio.disabled = radio.parentNode.hidden = !radio.checked && !modes.includes(radio.value);
  }
  $("asks").textContent = open ? `Result of ${open.name}` : ASKS[mode];
  $("output").dataset.hint = HINTS[mode] + (sees() ? " Paste, drop or attach a picture to ask about it." : "");
  $("output").classList.toggle("unshaded", !shaded);
  $("constraint").hidden = !kind;
  $("expects").textContent = EXPECTS[kind];
  $("pattern").placeholder = EXAMPLES[kind].value;
  $("toolbox").hidden = !calling();
  $("attach").hidden = !sees();
  for (const id of ["modes", "model", "adapter", "history"]) $(id).disabled = !!running;
  // Not `disabled`, which would throw the keyboard's focus off the button just pressed.
  for (const id of ["run", "new", "clear", "example"]) $(id).ariaDisabled = !!running;
  $("output").ariaBusy = !!running;
  $("stop").ariaDisabled = !running;
  showHistory();
}

const sees = () => session.mode === "chat" && !!info?.pictures;

// Those that a model on offer can go on with.
function showHistory() {
  const usable = ({ mode }) => !offered.length || offered.some(({ task }) => MODES[task]?.includes(mode));
  const others = storedSessions().filter((each) => each.id !== session.id && usable(each));
  const label = (each) => (each.mode === session.mode ? "" : `${each.mode[0].toUpperCase()}${each.mode.slice(1)}: `) + titleOf(each);
  setOptions($("history"), [session, ...others].map((each) => [label(each), each.id]), session.id);
}

function openSession(next) {
  const left = session;
  session = next;
  // A reload ends an answer that was still coming.
  session.turns = session.turns.filter((turn) => turn.role !== "assistant" || turn.over || turn.text || turn.reasoning || turn.asked);
  for (const turn of session.turns) turn.over = true;
  $("curl").hidden = $("undo").hidden = true;
  showFields();
  saveSession();
  if (left) forgetIfEmpty(left);
  showHistory();
  showTranscript();
  meter();
}

function withExample(next) {
  const { mode, fields } = next, example = EXAMPLES[fields.kind || (mode === "chat" && fields.tool_choice ? "tools" : "")];
  Object.assign(fields, LIMITS[mode] ? { prompt: example[mode] } : SEARCH_EXAMPLES[mode]);
  if (fields.kind && LIMITS[mode]) next.patterns[fields.kind] = example.value;
  return next;
}

// Goes back to the mode's latest session. With `carry` the change was not the user's, so unsent text comes along.
function changeMode(mode, carry) {
  const { model, adapter, fields: { prompt } } = session, typed = carry && LIMITS[mode] && !isExample(prompt);
  const earlier = typed ? undefined : storedSessions().find((each) => each.mode === mode && hasOwnText(each));
  const next = earlier ?? newSession(mode);
  if (typed) next.fields.prompt = prompt;
  else if (!earlier && isExample(next.patterns[next.fields.kind])) withExample(next);
  openSession(Object.assign(next, { model, adapter }));
}

// A new kind of constraint or of call gets its example, unless that would take the place of the user's own text.
function offerExample() {
  const untouched = !running && !hasOwnText(session) && isExample(session.patterns[session.fields.kind]);
  if (untouched) openSession(withExample(newSession(session.mode)));
  else showFields();
  clearErrors();
}

// The chat as it was stays in the history.
function edit(turn) {
  if (running) return;
  const next = newSession("chat");
  Object.assign(next, { turns: session.turns.slice(0, session.turns.indexOf(turn)), attached: [...turn.pictures] });
  next.fields.prompt = turn.asked;
  openSession(next);
  $("prompt").focus();
}

function attach(files) {
  return report(async () => {
    if (!info?.pictures) throw new Error("This model cannot see pictures.");
    if (!sees()) throw new Error("Pictures need Chat.");
    const ids = await Promise.all(files.map(readPicture));
    session.attached.push(...ids);
    saveSession();
    showFields();
    $("prompt").focus();
    await keepPictures(ids);
    return "Attached.";
  });
}

function detach(id) {
  session.attached = session.attached.filter((each) => each !== id);
  saveSession();
  showFields();
  $("prompt").focus();
}

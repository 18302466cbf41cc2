// What each control does, and the start.

const whenIdle = (action) => () => running || report(action);

$("form").onsubmit = (event) => {
  event.preventDefault();
  run();
};

$("form").oninput = ({ target }) => readField(target);
$("stop").onclick = () => running?.abort();
$("kind").onchange = $("tool_choice").onchange = offerExample;
$("shaded").onchange = refresh;
$("formatted").onchange = () => running || showTranscript();

$("modes").onchange = ({ target }) => report(() => changeMode(target.value));

$("history").onchange = () => report(() => {
  openSession(storedSession($("history").value) ?? session);
  lookAgain();
});

$("model").onchange = $("adapter").onchange = ({ target }) => report(() => {
  const model = $("model").value, modes = MODES[offered.find(({ id }) => id === model).task];
  const adapter = target.id === "adapter" ? target.value : "";
  if (modes && !modes.includes(session.mode)) changeMode(modes[0]);
  Object.assign(session, { model, adapter });
  saveSession();
  lookAgain();
});

$("new").onclick = whenIdle(() => {
  openSession(newSession(session.mode));
  $("prompt").focus();
});

$("example").onclick = whenIdle(() => {
  const left = session;
  openSession(withExample(newSession(session.mode)));
  return storedSession(left.id) ? "Yours is in the history. Press Run to try this one." : "Press Run to try it.";
});

// What is still in the boxes stays there.
$("clear").onclick = whenIdle(async () => {
  const left = session, { prompt, query } = left.fields, next = { ...newSession(left.mode), attached: [...left.attached] };
  await Promise.all(picturesIn(left).map(pictureUrl)); // in memory, for Undo
  Object.assign(next.fields, { prompt, query });
  forgetSession(left);
  openSession(next);
  await forgetUnusedPictures();
  $("undo").hidden = !left.turns.length;
  $("undo").onclick = whenIdle(async () => {
    openSession(left);
    await keepPictures(picturesIn(left));
    return "Restored.";
  });
  return "Cleared.";
});

$("copy").onclick = () => $("form").reportValidity() && report(async () => {
  $("curl").value = await curlCommand();
  $("curl").hidden = false;
  $("curl").scrollIntoView({ block: "nearest" });
  if (copyText($("curl").value)) return "Copied.";
  $("curl").select();
  return "Press Ctrl+C to copy the command.";
});

$("attach").onclick = () => $("files").click();

$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};

// An office program adds a picture of the text that was copied.
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};

document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach([...event.dataTransfer.files]);
};

let keyTimer;
$("key").oninput = () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(lookAgain, 300);
};

document.onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter") return;
  // A phone has no Shift+Enter, so its Enter begins a new line.
  const sends = event.target.id === "prompt" && session.mode === "chat" && !event.shiftKey && matchMedia("(hover)").matches;
  if (event.ctrlKey || event.metaKey || sends) {
    event.preventDefault();
    run();
  } else if (event.target.id === "key") {
    event.preventDefault();
    lookAgain();
    $("prompt").focus();
  }
};

window.onfocus = lookAgain;
window.onpagehide = () => running && saveSession();

$("tools").value = EXAMPLES.tools.value;
const first = lastSession();
openSession(first ?? Object.assign(newSession("chat"), { fields: { prompt: EXAMPLES[""].chat, max_tokens: LIMITS.chat } }));
lookAgain().then(pollServer);
forgetUnusedPictures();

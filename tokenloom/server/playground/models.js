// Following the server: whether it answers, the models that it offers, and what the chosen one can do.

const MODES = { generate: ["chat", "completion"], embed: ["embed"], rerank: ["rerank"] };
const TASKS = { embed: "embeds", rerank: "reranks", null: "cannot be loaded" };
const NO_CHAT = "This model has no chat template, so it cannot chat. Completion goes on from your prompt.";
const POLL_MS = 2000;

let offered = []; // the rows of /v1/models
let info; // of the chosen model or adapter; undefined until the server has answered
let trouble; // why it did not answer last time
let looks = 0;

const modesOf = ({ task, chat_template }) => (MODES[task] ?? []).filter((mode) => mode !== "chat" || chat_template !== false);
const chosenName = () => session.adapter || session.model;

// Makes the session's model one that is on offer, and its mode one that the model has. Throws what it also shows.
async function followServer(signal) {
  const look = ++looks;
  try {
    const { data } = await callForJson("v1/models", undefined, signal);
    const models = data.filter((each) => !each.parent), fits = ({ task }) => MODES[task]?.includes(session.mode);
    const model = (models.find(({ id }) => id === session.model) ?? models.find(fits) ?? models.find(({ task }) => task)).id;
    const adapter = data.find(({ id, parent }) => id === session.adapter && parent === model)?.id ?? "";
    const about = await callForJson(`info?model=${encodeURIComponent(adapter || model)}`, undefined, signal);
    if (look !== looks) return; // the user has chosen again
    const gone = chosenName() && chosenName() !== (adapter || model) ? chosenName() : "";
    [offered, info, trouble] = [data, about, undefined];
    Object.assign(session, { model, adapter });
    if (gone) warn(`${gone} is no longer served, so ${adapter || model} takes its place.`);
    $("notice").textContent = info.task === "generate" && !info.chat_template ? NO_CHAT : "";
    const modes = modesOf(info);
    if (modes.length && !modes.includes(session.mode)) changeMode(modes[0], true);
    showModels();
    refresh();
  } catch (error) {
    if (error.name !== "AbortError" && look === looks) showTrouble(error);
    throw error;
  }
}

function showTrouble(error) {
  trouble = error;
  if (error.status !== 401) {
    $("notice").textContent = `${error.message} The page goes on by itself when the server is ready.`;
    return;
  }
  $("notice").textContent = $("key").value.trim() ? "The server does not know this key." : "This server needs a key.";
  if ($("lock").hidden) {
    $("lock").hidden = false;
    $("key").focus();
  }
}

function showModels() {
  const models = offered.filter((each) => !each.parent), adapters = offered.filter(({ parent }) => parent === session.model);
  const label = ({ id, task, loaded }) => [id, TASKS[task], loaded && models.length > 1 && "loaded"].filter(Boolean).join(" · ");
  setOptions($("model"), models.map((each) => [label(each), each.id]), session.model);
  setOptions($("adapter"), [["None", ""], ...adapters.map(({ id }) => [id, id])], session.adapter);
  $("adapters").hidden = !adapters.length;
  const context = info.limits.context_length && `context of ${info.limits.context_length.toLocaleString("en")} tokens`;
  $("about").textContent = [info.device?.toUpperCase(), info.quantize ?? info.dtype, context].filter(Boolean).join(" · ");
}

// A list that the user has opened would close if it were filled anew.
function setOptions(select, options, value) {
  if (JSON.stringify([...select.options].map((each) => [each.textContent, each.value])) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map((each) => new Option(...each)));
  }
  select.value = value;
}

const lookAgain = () => running || followServer().catch(() => {});

// /ready needs no key and leaves no line in the log.
async function pollServer() {
  if (!document.hidden) {
    const ready = await fetch("ready").then((response) => response.ok, () => false);
    if (ready ? trouble && trouble.status !== 401 : !trouble) await lookAgain();
  }
  setTimeout(pollServer, POLL_MS);
}

// Showing errors and warnings, in the page's own names for things.

// The control that fills each of the API's fields.
const BOXES = {
  ...Object.fromEntries([...NUMBERS, "tools", "tool_choice", "reasoning_effort", "query", "truncate"].map((id) => [id, id])),
  ...Object.fromEntries(["regex", "structured_outputs", "response_format", "json_schema"].map((name) => [name, "pattern"])),
  ...Object.fromEntries(["prompt", "messages", "input", "documents"].map((name) => [name, "prompt"])),
  stop: "stops",
  model: "model",
};

function nameOf(id) {
  if (id === "pattern") return $("kind").selectedOptions[0].text;
  return ($(id).ariaLabel ?? [...$(id).labels[0].childNodes].find((node) => node !== $(id)).textContent).split(",")[0].trim();
}

// Only names that are no plain words, and none inside a quotation of the user's text.
function inOwnWords(message) {
  const renamed = message.replace(/'[^' ]*'|"[^"]*"|\b[a-z]+(?:_[a-z]+)+\b/g, (word) => BOXES[word] ? nameOf(BOXES[word]) : word);
  return renamed.replace("set truncate to true", `tick "${nameOf("truncate")}"`).replace("Use required or name a tool", "Use Required");
}

function showError(error) {
  const box = error.box ?? BOXES[error.param];
  const problem = error.param && box ? error.message.replace(/^[\w.[\]]+: /, "") : error.message;
  $("error").textContent = error.status === 401 ? "API key: type this server's key above." : `${box ? `${nameOf(box)}: ` : ""}${inOwnWords(problem)}`;
  if (box) $(box).ariaInvalid = true;
  if (["pattern", "tools"].includes(box)) pointAt($(box).value, problem);
  $("problems").scrollIntoView({ block: "nearest" });
  if (error.status === 401) $("key").focus();
}

// Shows the line of `text` that an error names, with a caret under the place. Python counts in code points.
function pointAt(text, message) {
  const [, position] = /at position (\d+)/.exec(message) ?? [];
  const [, line, column] = /line (\d+),? column (\d+)/.exec(message) ?? [];
  const before = [...text].slice(0, position).join("").split("\n");
  const [row, offset] = line ? [line - 1, column - 1] : [before.length - 1, [...before.at(-1)].length];
  if (!line && !position) return;
  const from = Math.max(0, offset - 24), shown = [...(text.split("\n")[row] ?? "")].slice(from, offset + 30);
  $("where").textContent = `${shown.join("").replaceAll("\t", " ")}\n${" ".repeat(offset - from)}^`;
}

function warn(warning) {
  const text = `Warning: ${inOwnWords(warning)}`;
  if (![...$("warnings").children].some((each) => each.textContent === text)) append($("warnings"), "li", "", text);
}

function clearErrors() {
  for (const id of ["error", "where", "warnings"]) $(id).replaceChildren();
  for (const box of document.querySelectorAll("[aria-invalid]")) box.ariaInvalid = null;
}

// Runs an action, and shows what it returns or what it throws.
async function report(action) {
  clearErrors();
  try {
    $("status").textContent = await action() ?? "";
  } catch (error) {
    $("status").textContent = error.name === "AbortError" ? "Stopped." : "";
    if (error.name !== "AbortError") showError(error);
  }
}

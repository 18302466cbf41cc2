// Formatted answers. The server's library writes the HTML, with all markup in the text escaped.

const REST_MS = 150; // between two requests for one answer, and more for a long one

const formatting = new WeakMap(); // for each turn, the work that is under way or has failed
const languageOf = (element) => /^language-(.*)/.exec(element.className)?.[1];

// Keeps `turn.html` up with the text. If the server fails to, the text is shown as it is.
function format(turn, show) {
  if (!formatting.has(turn) && turn.htmlLength !== turn.text.length) formatting.set(turn, catchUp(turn, show));
}

async function catchUp(turn, show) {
  while (turn.htmlLength !== turn.text.length) {
    const { text } = turn;
    const { html } = await callForJson("playground/markdown", { text }).catch(() => ({}));
    Object.assign(turn, { html, htmlLength: html === undefined ? undefined : text.length });
    show();
    if (turn.over && session.turns.includes(turn)) saveSession();
    if (html === undefined) return;
    if (!turn.over) await new Promise((wake) => setTimeout(wake, REST_MS + text.length / 200));
  }
  formatting.delete(turn);
}

// Blocks that have not changed stay, and so does what the user has selected in them.
function showFormatted(box, turn) {
  const template = Object.assign(document.createElement("template"), { innerHTML: turn.html });
  const root = document.adoptNode(template.content);
  shadeFormatted(root, turn.text, turn.marks.text);
  for (const link of root.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  for (const pre of root.querySelectorAll("pre")) frameCode(pre);
  const blocks = [...root.children], same = blocks.findIndex((block, at) => !block.isEqualNode(box.childNodes[at]));
  const kept = same < 0 ? blocks.length : same;
  while (box.childNodes.length > kept) box.lastChild.remove();
  box.append(...blocks.slice(kept));
}

function frameCode(pre) {
  const frame = Object.assign(document.createElement("div"), { className: "code" }), head = append(frame, "div");
  append(head, "small", "", languageOf(pre.firstChild));
  addCopyButton(head, () => pre.textContent);
  pre.replaceWith(frame);
  frame.append(pre);
  pre.dir = "ltr";
}

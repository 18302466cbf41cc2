// Showing how likely each token was.

// The elements for `source` from `start` to `end`.
function shadedText(source, marks, start, end) {
  const pieces = document.createDocumentFragment();
  let low = 0;
  for (let high = marks.length; low < high; ) {
    const middle = (low + high) >> 1;
    if (marks[middle][1] <= start) low = middle + 1;
    else high = middle;
  }
  for (; marks[low]?.[0] < end; low++) {
    const [from, to, p] = marks[low];
    if (from > start) pieces.append(source.slice(start, from));
    const span = append(pieces, "span", "token", source.slice(Math.max(from, start), start = Math.min(to, end)));
    span.style.setProperty("--p", p);
    span.title = `${Number((100 * p).toPrecision(3))}%`;
  }
  if (start < end) pieces.append(source.slice(start, end));
  return pieces;
}

// Each line of formatted text is in the source, in order, unless it was written with an escape. That one stays plain.
function shadeFormatted(root, source, marks) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), nodes = [];
  while (walker.nextNode()) if (walker.currentNode.data.trim()) nodes.push(walker.currentNode);
  let at = 0, previous;
  for (const node of nodes) {
    const language = languageOf(node.parentNode);
    // A fence's language and a link's address are in the source, and not in the text.
    if (language) at = Math.max(at, source.indexOf(language, at) + language.length);
    if (previous?.closest("a") && previous.closest("a") !== node.parentNode.closest("a")) {
      at += /^[*_`~]*\]\([^)]*\)/.exec(source.slice(at, at + 2000))?.[0].length ?? 0;
    }
    previous = node.parentNode;
    const pieces = document.createDocumentFragment();
    for (const line of node.data.split(/(\n)/)) {
      const start = line.trim() ? source.indexOf(line, at) : -1;
      pieces.append(start < 0 ? line : shadedText(source, marks, start, at = start + line.length));
    }
    node.replaceWith(pieces);
  }
}

function pickToken(token) {
  document.querySelector(".picked")?.classList.remove("picked");
  token?.classList.add("picked");
  token?.scrollIntoView({ block: "nearest" });
  $("chance").textContent = token ? `${JSON.stringify(token.textContent)} had a probability of ${token.title}` : "";
}

$("output").onclick = ({ target }) => pickToken(target.closest(".token"));

$("output").onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.target !== $("output") || event.altKey || event.shiftKey) return;
  event.preventDefault();
  const tokens = [...document.querySelectorAll(".token")].filter((each) => !each.closest("details:not([open])"));
  const at = tokens.indexOf(document.querySelector(".picked"));
  const newest = step < 0 ? tokens.at(-1) : tokens.find((each) => $("output").lastChild.contains(each)) ?? tokens[0];
  pickToken(at < 0 ? newest : tokens[at + step] ?? tokens[at]);
};

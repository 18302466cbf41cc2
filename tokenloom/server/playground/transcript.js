// Showing the session's turns.

let following = true; // the user has not scrolled up from the end
let lastTop = 0;

$("output").onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = $("output");
  following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
};

function keepInView() {
  if (following) $("output").scrollTop = $("output").scrollHeight;
}

new ResizeObserver(keepInView).observe($("output"));

// Returns what brings the last turn's elements up to date.
function showTranscript() {
  $("output").replaceChildren();
  pickToken();
  const updates = session.turns.map(addEntry);
  [following, lastTop] = [LIMITS[session.mode] !== undefined, 0];
  keepInView();
  return updates.at(-1);
}

function addEntry(turn) {
  const entry = append($("output"), "article", "entry"), box = append(entry, "div", "turn"), footer = append(entry, "footer");
  entry.dataset.role = turn.role;
  box.dir = "auto";
  if (turn.table) {
    showTable(box, turn.table);
    append(footer, "small", "", turn.table.note);
  } else if (turn.role === "assistant") {
    return showAnswer(turn, box, footer);
  } else {
    if (turn.call) box.dataset.name = turn.call.name;
    showPictures(append(box, "ul", "pictures"), turn.pictures);
    box.append(turn.asked);
    addButton(footer, "Edit", () => edit(turn));
    if (turn === session.turns.at(-1) && !openCalls().length) addButton(footer, "Retry", retry);
  }
}

function showAnswer(turn, box, footer) {
  if (turn.asked) append(box, "span", "given", turn.asked);
  const chat = session.mode === "chat", text = append(box, chat ? "div" : "span"), calls = [];
  const formatted = chat && session.fields.formatted && !turn.constrained, shown = { text: 0, reasoning: 0 };
  const grow = (parent, field) => parent.append(shadedText(turn[field], turn.marks[field], shown[field], shown[field] = turn[field].length));
  let reasoning, html;

  function showText() {
    if (!formatted || turn.html === undefined) {
      if (html !== undefined) text.replaceChildren();
      [html, text.className] = [undefined, ""];
      grow(text, "text");
    } else if (html !== turn.html) {
      [html, text.className, shown.text] = [turn.html, "markdown", 0];
      showFormatted(text, turn);
    }
    keepInView();
  }

  function update() {
    if (turn.reasoning && !reasoning) {
      reasoning = box.insertBefore(Object.assign(append(box, "details", "reasoning"), { open: !turn.text || !turn.over }), text);
      append(reasoning, "summary", "", "Reasoning");
    }
    if (reasoning) grow(reasoning, "reasoning");
    turn.calls.forEach((call, at) => {
      (calls[at] ??= append(box, "div", "call")).dataset.name = call.name;
      calls[at].textContent = call.arguments;
      calls[at].classList.toggle("cut", !!turn.over && !madeCalls(turn).length);
    });
    if (turn.over) showFooter(turn, footer);
    showText();
    if (formatted && turn.text) format(turn, showText);
  }

  update();
  return update;
}

const seedOf = ({ seed }) => seed === undefined ? "" : `Seed ${seed}.`;

function showFooter(turn, footer) {
  const ending = { length: "Cut off at the token limit.", undefined: "Unfinished." }[turn.finish];
  const facts = [offered.length > 1 && `${turn.model}.`, ending, seedOf(turn)].filter(Boolean).join(" ");
  footer.replaceChildren();
  if (facts) append(footer, "small", "", facts);
  if (turn.text) addCopyButton(footer, () => turn.text);
  if (session.mode === "chat" && turn === session.turns.at(-1)) addButton(footer, "Retry", retry);
}

function meter() {
  const start = performance.now();
  let count = 0, first;
  for (const id of ["first", "rate", "count"]) $(id).textContent = "–";
  return (tokens) => {
    if (!tokens) return;
    const now = performance.now();
    count += tokens;
    first ??= { now, count };
    $("first").textContent = `${Math.round(first.now - start)} ms`;
    $("count").textContent = count;
    if (now > first.now) $("rate").textContent = (1000 * (count - first.count) / (now - first.now)).toFixed(1);
  };
}

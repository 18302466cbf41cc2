// Showing answers and errors.

// The only way that text reaches the page, so none of it is ever read as markup.
function append(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addTurn(role, text) {
  const turn = append($("output"), "div", "turn", text);
  turn.dir = "auto";
  if (role) turn.dataset.role = role;
  return turn;
}

// A chunk's tokens, as [bytes, log-probability]. A completion spells a part of a character as "bytes:\xe2\x80".
function tokensOf({ logprobs }) {
  if (logprobs?.content) return logprobs.content.map((entry) => [Uint8Array.from(entry.bytes ?? []), entry.logprob]);
  return (logprobs?.tokens ?? []).map((token, index) => [
    /^bytes:(\\x..)+$/.test(token)
      ? Uint8Array.from(token.split("\\x").slice(1), (hex) => parseInt(hex, 16))
      : new TextEncoder().encode(token),
    logprobs.token_logprobs[index],
  ]);
}

// The stream's text decides what is shown. It can lag behind the tokens, as when it may be the start of a stop string.
function shader() {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true }), waiting = [];
  let carried = 0;
  return (parent, text, tokens = []) => {
    for (const [bytes, logprob] of tokens) {
      const piece = decoder.decode(bytes, { stream: true });
      carried += logprob;
      if (!piece && bytes.length) continue; // a character spelled by several tokens is as likely as all of them
      waiting.push({ piece, p: Math.exp(carried) });
      carried = 0;
    }
    while (text && waiting.length) {
      const { piece, p } = waiting.shift(), shown = piece.slice(0, text.length);
      if (!shown || !text.startsWith(shown)) continue; // a special token, which adds no text
      const span = append(parent, "span", "token", shown);
      span.style.setProperty("--p", p);
      span.title = `${(100 * p).toPrecision(3)}%`;
      text = text.slice(shown.length);
      if (shown !== piece) waiting.unshift({ piece: piece.slice(shown.length), p });
    }
    if (text) parent.append(text);
  };
}

// Shows each chunk's choice in `turn`, with reasoning and calls apart from the text, and adds it to the message `reply`.
function writer(turn, reply) {
  const shade = shader(), boxes = [];
  let reasoning;
  return (choice, tokens) => {
    const { content = choice.text, reasoning_content: thought, tool_calls: calls } = choice.delta ?? {};
    shade(turn, "", tokens);
    if (thought) {
      if (!reasoning) {
        reasoning = Object.assign(append(turn, "details", "reasoning"), { open: true });
        append(reasoning, "summary", "", "Reasoning");
      }
      reply.reasoning_content = (reply.reasoning_content ?? "") + thought;
      shade(reasoning, thought);
    }
    reply.content += content ?? "";
    shade(turn, content);
    for (const { index, id, function: { name, arguments: text } } of calls ?? []) {
      if (!boxes[index]) {
        (boxes[index] = append(turn, "div", "call")).dataset.name = name;
        (reply.tool_calls ??= [])[index] = { id, type: "function", function: { name, arguments: "" } };
      }
      reply.tool_calls[index].function.arguments += text ?? "";
      boxes[index].append(text ?? "");
    }
  };
}

// Shows the line of `text` that an error names, with a caret under the place. Python counts in code points.
function pointAt(text, message) {
  const [, position] = /at position (\d+)/.exec(message) ?? [];
  const [, line, column] = /line (\d+),? column (\d+)/.exec(message) ?? [];
  const before = [...text].slice(0, position).join("").split("\n");
  const [row, offset] = line ? [line - 1, column - 1] : [before.length - 1, [...before.at(-1)].length];
  if (!line && !position) return;
  const from = Math.max(0, offset - 30), shown = [...(text.split("\n")[row] ?? "")].slice(from, offset + 30);
  $("where").textContent = `${shown.join("").replaceAll("\t", " ")}\n${" ".repeat(offset - from)}^`;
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

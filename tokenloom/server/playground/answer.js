// Reading an answer's stream into a turn.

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

// `marks` has a [start, end, probability] for each token of the text, and of the reasoning.
function newAnswer(more) {
  return { role: "assistant", text: "", reasoning: "", calls: [], marks: { text: [], reasoning: [] }, ...more };
}

// Gives a function that adds a chunk's choice to the turn, and returns the number of its tokens.
function answerReader(turn) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true }), waiting = [];
  let carried = 0;

  function expect(tokens) {
    for (const [bytes, logprob] of tokens) {
      const piece = decoder.decode(bytes, { stream: true });
      carried += logprob;
      if (!piece && bytes.length) continue; // a character spelled by several tokens is as likely as all of them
      waiting.push({ piece, p: Number(Math.exp(carried).toPrecision(4)) });
      carried = 0;
    }
  }

  // The stream's text decides what is shown. It can lag behind the tokens, as when it may be the start of a stop string.
  function add(field, text) {
    let at = turn[field].length;
    turn[field] += text;
    while (text && waiting.length) {
      const { piece, p } = waiting.shift(), shown = piece.slice(0, text.length);
      if (!shown || !text.startsWith(shown)) continue; // a special token or a marker, which adds no text
      turn.marks[field].push([at, at += shown.length, p]);
      text = text.slice(shown.length);
      if (shown !== piece) waiting.unshift({ piece: piece.slice(shown.length), p });
    }
  }

  return (choice) => {
    const { content = choice.text, reasoning_content: reasoning, tool_calls: calls } = choice.delta ?? {};
    const tokens = tokensOf(choice);
    expect(tokens);
    add("reasoning", reasoning ?? "");
    add("text", content ?? "");
    for (const { index, id, function: { name, arguments: text } } of calls ?? []) {
      (turn.calls[index] ??= { id, name, arguments: "" }).arguments += text ?? "";
    }
    if (choice.finish_reason) Object.assign(turn, { finish: choice.finish_reason, steered: choice.steered });
    return tokens.length;
  };
}

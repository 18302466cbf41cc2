// One run, from the request to the saved answer.

let running; // its AbortController

// With `again`, a chat's last question is answered anew.
async function run(again) {
  if (running || !$("form").reportValidity()) return;
  running = new AbortController();
  $("status").textContent = "Running…";
  $("curl").hidden = $("undo").hidden = true;
  refresh();
  await report(async () => {
    const { mode } = session;
    try {
      await followServer(running.signal);
      if (session.mode !== mode) return "The server's model has changed.";
      if (!info.loaded) $("status").textContent = "Loading the model…";
      return await (LIMITS[mode] ? generate(again, running.signal) : score(running.signal));
    } finally {
      running.abort();
      running = undefined;
      saveSession();
      refresh();
      if (!info?.loaded && !trouble) lookAgain();
    }
  });
}

const retry = () => run(true);

async function score(signal) {
  const { mode, fields: { query, prompt } } = session, body = await requestBody(), began = performance.now();
  const answer = await callForJson(PATHS[mode], body, signal), ms = Math.round(performance.now() - began);
  const table = mode === "embed" ? similarityTable(body.input, answer) : rankingTable(body.documents, answer);
  session.turns = [{ role: "scores", asked: query || prompt, table }];
  showTranscript();
  return `Finished: ${answer.usage.total_tokens} tokens in ${ms} ms.`;
}

// What was typed leaves its box only once the server has taken it, so an error costs nothing.
function post(typed) {
  session.turns.push(typed);
  session.attached = session.attached.filter((id) => !typed.pictures.includes(id));
  if (session.fields.prompt === typed.asked) session.fields.prompt = "";
  showFields();
}

async function generate(again, signal) {
  const chat = session.mode === "chat", typed = chat && !again ? typedTurn() : undefined;
  if (chat && !again && !typed) throw mistake("prompt", "type one first.");
  if (typed && openCalls().length > 1) {
    post(typed);
    showTranscript();
    return "The next call needs its result too.";
  }
  const turns = !chat ? [] : typed ? [...session.turns, typed] : questionTurns();
  const body = await requestBody(turns, nextSeed), measure = meter();
  const response = await call(PATHS[session.mode], { ...body, stream: true, logprobs: chat ? true : 0 }, signal);
  nextSeed = randomSeed();
  if (typed) post(typed);
  const seed = body.temperature === 0 ? undefined : body.seed;
  const turn = newAnswer({ asked: body.prompt, model: body.model, seed, constrained: !!session.fields.kind });
  session.turns = [...turns, turn];
  saveSession();
  $("status").textContent = "Running…";
  const read = answerReader(turn), update = showTranscript();
  try {
    for await (const { choices: [choice], warnings } of events(response)) {
      warnings?.forEach(warn);
      if (choice) measure(read(choice));
      update();
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  } finally {
    turn.over = true;
    update();
    if (chat && !(turn.finish || turn.text || turn.reasoning || turn.calls.length)) {
      session.turns.pop();
      showTranscript();
    }
  }
  if (turn.finish) await formatting.get(turn);
  const ending = { length: "Reached the token limit.", undefined: "Stopped." }[turn.finish] ?? "Finished.";
  return [ending, turn.steered && "Steered to a match, to fit the token limit.", seedOf(turn)].filter(Boolean).join(" ");
}

// Calling the server.

// JSON that goes into a body as it was typed. JavaScript's own numbers would round its long integers.
class Typed {
  constructor(text) {
    this.text = text.trim().replace(/\s*\n\s*/g, " "); // no string of valid JSON holds a line break
  }
}

function encode(body) {
  const mark = `typed${Math.random()}`, texts = [];
  const json = JSON.stringify(body, (_, value) => value instanceof Typed ? texts.push(value.text) && mark : value);
  return json.replaceAll(`"${mark}"`, () => texts.shift());
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw Object.assign(new Error("API key: must be printable ASCII."), { status: 401 });
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: body && encode(body), headers, signal }).catch(lost);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const { message = `The server answered ${response.status}.`, param } = answer?.error ?? {};
  throw Object.assign(new Error(message), { param, status: response.status });
}

const callForJson = async (...given) => (await call(...given)).json();

function lost(error) {
  throw error.name === "AbortError" ? error : Object.assign(new Error("Cannot reach the server."), { status: 0 });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new Error("The connection closed before the answer was over.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw Object.assign(new Error(event.error.message), { param: event.error.param });
      yield event;
    }
  }
}

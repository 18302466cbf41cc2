// Calling the server.

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("API key: must be printable ASCII.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const { message = `The server answered ${response.status}.`, param } = answer?.error ?? {};
  throw Object.assign(new Error(message), { param });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was over.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// A request as a command for a shell.

const LONGEST_ARGUMENT = 30_000; // characters; Linux allows 128 KiB

// That of the answer on the screen, unless something new has been typed. Then it is that of the next answer.
async function curlCommand() {
  const typed = typedTurn(), last = session.turns.at(-1), chat = session.mode === "chat";
  if (chat && !typed && !last) throw mistake("prompt", "type one first.");
  const repeats = chat ? !typed : last?.asked === session.fields.prompt;
  const body = await requestBody(typed ? [...session.turns, typed] : questionTurns(), (repeats ? last.seed : undefined) ?? nextSeed);
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`, json = encode(body);
  return [
    `curl ${quote(new URL(PATHS[session.mode], location.href).href)} -H 'Content-Type: application/json'`,
    // Commands get pasted into chats and tickets, so the key itself stays out.
    ...($("key").value.trim() ? ['-H "Authorization: Bearer $TOKENLOOM_API_KEY"'] : []),
    json.length > LONGEST_ARGUMENT ? `--data-binary @- <<'JSON'\n${json}\nJSON\n` : `-d ${quote(json)}`,
  ].join(" \\\n  ");
}

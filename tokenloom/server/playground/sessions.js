// Keeping sessions in the browser. A session is one chat, completion or search, with its settings and its unsent text.

const PREFIX = `tokenloom ${location.pathname} `;
const LIMITS = { chat: "2048", completion: "128" }; // of new tokens
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

let session;

// A browser may be set to keep nothing. The page then works, and says so when there is something to lose.
function stored(read, otherwise) {
  try {
    return read();
  } catch {
    return otherwise;
  }
}

const storedSession = (id) => stored(() => JSON.parse(localStorage.getItem(PREFIX + id)), null);

// The latest first.
function storedSessions() {
  const keys = stored(() => Object.keys(localStorage), []).filter((key) => key.startsWith(PREFIX));
  const found = keys.map((key) => storedSession(key.slice(PREFIX.length))).filter((each) => each?.version === 1);
  return found.sort((a, b) => b.saved - a.saved);
}

// Each tab goes back to its own.
const lastSession = () => storedSession(stored(() => sessionStorage.getItem(PREFIX))) ?? storedSessions()[0];

// It has the settings of the session before it.
function newSession(mode) {
  const fields = { ...session?.fields, prompt: "", query: "" };
  if (LIMITS[mode] && [undefined, ...Object.values(LIMITS)].includes(fields.max_tokens)) fields.max_tokens = LIMITS[mode];
  const { model = "", adapter = "", patterns } = session ?? {};
  return { version: 1, id: newId(), mode, model, adapter, fields, patterns: { ...patterns }, turns: [], attached: [] };
}

function saveSession() {
  // Another tab has changed it, so both versions are kept.
  if (![undefined, session.saved].includes(storedSession(session.id)?.saved)) session.id = newId();
  const saved = Math.max(Date.now(), (session.saved ?? 0) + 1);
  try {
    localStorage.setItem(PREFIX + session.id, JSON.stringify({ ...session, saved }));
    session.saved = saved;
    sessionStorage.setItem(PREFIX, session.id);
  } catch {
    if (hasOwnText(session)) warn("The browser's storage is full or off, so a reload would lose this. Clear older chats.");
  }
}

function forgetSession({ id, saved }) {
  if (storedSession(id)?.saved === saved) stored(() => localStorage.removeItem(PREFIX + id));
}

const askedIn = ({ turns, fields }) => [...turns.map((turn) => turn.asked), fields.query, fields.prompt].filter(Boolean);
const picturesIn = ({ turns, attached }) => [...turns.flatMap((turn) => turn.pictures ?? []), ...attached];
const hasOwnText = (each) => !askedIn(each).every(isExample) || picturesIn(each).length > 0;
const settingsText = ({ fields, patterns }) => [fields.system, fields.stops, fields.tools, ...Object.values(patterns)];

// One that holds nothing of the user's that another does not hold would only crowd the history.
function forgetIfEmpty(left) {
  const elsewhere = storedSessions().filter(({ id }) => id !== left.id).flatMap(settingsText);
  if (!hasOwnText(left) && settingsText(left).every((text) => isExample(text) || elsewhere.includes(text))) forgetSession(left);
}

function titleOf(each) {
  const asked = askedIn(each), text = asked.find((one) => !isExample(one)) ?? asked[0];
  return [...(text ?? (picturesIn(each).length ? "A picture" : "Empty")).trim().replace(/\s+/g, " ")].slice(0, 48).join("");
}

// For each kind of constraint, a value and a prompt in each mode. A test checks their answers on the default model.

const EXAMPLES = {
  "": {
    value: "",
    completion: "The water cycle has three main stages:",
    chat: "What is the capital of France?",
  },
  regex: {
    value: "\\d{4}-\\d{2}-\\d{2}",
    completion: "Apollo 11 landed on July 20, 1969. As YYYY-MM-DD, that is:\n",
    chat: "Apollo 11 landed on July 20, 1969. Write that date as YYYY-MM-DD.",
  },
  schema: {
    value: `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"}
  },
  "required": ["name", "age", "city"],
  "additionalProperties": false
}`,
    completion: "Maria is 34 years old and lives in Lisbon.\nHer name, age and city as JSON:\n",
    chat: "Maria is 34 years old and lives in Lisbon. Give her name, age and city as JSON.",
  },
  choice: {
    value: "Madrid\nRome\nParis\nBerlin",
    completion: "The capital of Japan:\nTokyo\nThe capital of Italy:\n",
    chat: "Which city is the capital of Italy? Answer with one word.",
  },
  grammar: {
    value: `start: "SELECT " column " FROM users WHERE " test ";"
test: column COMPARISON NUMBER
column: "name" | "age" | "city"
COMPARISON: " > " | " < " | " = "
NUMBER: /[0-9]{1,3}/`,
    completion: "-- The name of every user older than 30, from the table users\n",
    chat: "Write SQL for the name of every user older than 30, from the table users.",
  },
  tools: {
    value: `[{
  "type": "function",
  "function": {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
      "type": "object",
      "properties": {
        "city": {"type": "string"}
      },
      "required": ["city"]
    }
  }
}]`,
    chat: "What is the weather in Paris?",
  },
};

const SEARCH_EXAMPLES = {
  embed: { prompt: "A cat sleeps on the sofa.\nA kitten is napping.\nThe train leaves at noon." },
  rerank: {
    query: "How do plants make food?",
    prompt: "The train leaves at noon.\nPhotosynthesis turns sunlight, water and air into food for a plant.\nMany plants are grown in pots.",
  },
};

// Whether a text is empty or the page's own, so that an example may take its place unasked.
const isExample = (text) => !text || Object.values({ ...EXAMPLES, ...SEARCH_EXAMPLES }).flatMap(Object.values).includes(text);

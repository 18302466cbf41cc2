// Embeddings and rankings, as tables.

const MOST_COMPARED = 12; // texts that get a column

// A table is a head and rows. A cell is text, or [a number, its share of the strongest shade].
function similarityTable(texts, { data }) {
  const vectors = data.map(({ embedding }) => embedding), compared = vectors.slice(0, MOST_COMPARED);
  const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
  const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
  const start = (vector) => `${vector.slice(0, 3).map((value) => value.toFixed(3)).join(", ")}, …`;
  return {
    head: ["", "Text", ...compared.map((_, at) => at + 1), `Vector of ${vectors[0].length}`],
    rows: vectors.map((a, at) => [at + 1, texts[at], ...compared.map((b) => Array(2).fill(cosine(a, b))), start(a)]),
    note: "Each number is the cosine similarity of two texts.",
  };
}

function rankingTable(texts, { results }) {
  const scores = results.map((each) => each.relevance_score), least = Math.min(0, ...scores), most = Math.max(1, ...scores);
  return {
    head: ["Rank", "Score", "Document"],
    rows: results.map(({ index }, at) => [at + 1, [scores[at], (scores[at] - least) / (most - least)], texts[index]]),
    note: "The best match comes first.",
  };
}

function showTable(parent, { head, rows }) {
  const table = append(parent, "table"), first = append(table, "tr");
  for (const text of head) append(first, "th", "", text);
  for (const cells of rows) {
    const row = append(table, "tr");
    for (const cell of cells) {
      if (!Array.isArray(cell)) append(row, "td", "", cell);
      else append(row, "td", "score", cell[0].toFixed(3)).style.setProperty("--share", Math.max(0, cell[1]));
    }
  }
}

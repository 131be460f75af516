// Ranks the sections of sections.js. The number of matching terms decides first, and then their frequency.
const queryText = (new URLSearchParams(location.search).get("q") ?? "").trim();
const terms = queryText.toLowerCase().split(/\s+/).map((word) => word.replace(/^["“]|["”?,.]$/g, "")).filter(Boolean);
const contentTerms = terms.filter((word) => !stopwords.has(word));

// A plain word also finds its other endings and its British spelling. Anything else, such as R@1, is taken as it is.
function makePattern(word) {
  const isWord = /^[a-z]{4,}$/.test(word);
  let stem = isWord ? new Stemmer().stemWord(word) : word;
  while (!word.startsWith(stem)) stem = stem.slice(0, -1);
  let source = stem.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  if (isWord) source = source.replace(/(?<=..)ou?r/, "ou?r").replace(/(?<=licen)[cs]|(?<=...i)[sz]$/, "[csz]");
  return new RegExp(`(?<![a-z0-9])${source}${isWord ? "" : "(?![a-z0-9])"}`, "gi");
}

const patterns = (contentTerms.length ? contentTerms : terms).map(makePattern);
const countMatches = (text, pattern) => text.match(pattern)?.length ?? 0;
const ranked = SECTIONS.map((section) => {
  const scores = patterns.map((pattern) => 4 * countMatches(section.title, pattern) + Math.log1p(countMatches(section.text, pattern)));
  return { ...section, words: scores.filter(Boolean).length, score: scores.reduce((a, b) => a + b, 0) };
}).filter((entry) => entry.words).sort((a, b) => b.words - a.words || b.score - a.score);
const best = ranked.filter((entry) => entry.words === ranked[0].words);

document.querySelector("#asked").value = queryText;
document.querySelector("#found").textContent =
  !queryText ? "" : !best.length ? "No page has any of those words."
  : `Sections that have ${best[0].words < patterns.length ? "some" : "all"} of those words: ${best.length}.`;
for (const { address, title, text } of best) {
  const first = patterns.map((pattern) => text.search(pattern)).find((offset) => offset >= 0) ?? 0;
  const start = text.lastIndexOf(" ", Math.max(first - 60, 0)) + 1;
  const excerpt = `${start ? "…" : ""}${text.slice(start, start + 220)}…`;
  document.querySelector("ul.search").appendChild(document.createElement("li")).append(
    Object.assign(document.createElement("a"), { href: address, textContent: title }),
    Object.assign(document.createElement("p"), { textContent: excerpt }),
  );
}

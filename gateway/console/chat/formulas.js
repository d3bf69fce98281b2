// Formulas: finding LaTeX in Markdown, and drawing it as MathML with Temml.

import { element } from "../dom.js";

// A lone dollar sign is also money, or a shell's variable. So it opens a formula only between a
// non-word and a non-space, and the next one must close it between a non-space and a non-word.
const DOLLAR_PARTS = [
  /(?<![\w$])\$(?!\s)/,
  /(?!\d[\d.,]*\s+\(?[A-Za-z]{2})/, // an amount that a word follows
  /((?:\\.|[^\\$`\n]){1,500})/,
  /(?<!\s)\$(?![\w${(])/,
];
const INLINE = [
  { pattern: /\$\$([^]{1,2000}?)\$\$/y, isDisplay: true },
  // In a line of text, \[1\] is a citation whose brackets are escaped.
  { pattern: /\\\[(?!\d[\d, ]*\\\])([^]{1,2000}?)\\\]/y, isDisplay: true },
  { pattern: /\\\(([^]{1,2000}?)\\\)/y },
  { pattern: new RegExp(DOLLAR_PARTS.map(({ source }) => source).join(""), "y") },
];
const CLOSERS = { $$: "$$", "\\[": "\\]" }; // of a formula that has lines of its own
const MOST_LINES = 100;
const LARGEST = [20, 200]; // a size that a formula may ask for, in em and in points

/** A plugin for markdown-it, which makes tokens of the type `formula`. */
export function findFormulas(parser) {
  parser.inline.ruler.before("escape", "formula", findInLine);
  const interrupts = { alt: ["paragraph", "blockquote", "list"] };
  parser.block.ruler.before("fence", "formula", findBlock, interrupts);
}

/** What is not valid LaTeX is shown as it was written. */
export function drawFormula({ content, markup, block, meta: { isDisplay } }) {
  const box = element(block ? "div" : "span", { className: "formula" });
  box.classList.toggle("display", Boolean(isDisplay));
  try {
    const options = { displayMode: isDisplay, throwOnError: true, maxSize: LARGEST };
    box.append(window.temml.__renderToMathMLTree(content, options).toNode());
  } catch {
    return element(block ? "p" : "span", {}, markup);
  }
  // \label and \ref would let a model give its elements the page's own ids, and make links.
  for (const node of box.querySelectorAll("[id], [href]")) {
    node.removeAttribute("id");
    node.removeAttribute("href");
  }
  return box;
}

function findInLine(state, isProbe) {
  for (const { pattern, isDisplay } of INLINE) {
    pattern.lastIndex = state.pos;
    const [markup, content] = pattern.exec(state.src) ?? [];
    if (!markup || state.pos + markup.length > state.posMax) continue;
    const fields = { content, markup, meta: { isDisplay } };
    if (!isProbe) Object.assign(state.push("formula", "", 0), fields);
    state.pos += markup.length;
    return true;
  }
  return false;
}

/** Its lines may look like a list or a heading, so they are taken before those rules see them. */
function findBlock(state, first, end, isProbe) {
  const lineAt = (n) => state.src.slice(state.bMarks[n] + state.tShift[n], state.eMarks[n]).trim();
  const closer = CLOSERS[lineAt(first).slice(0, 2)];
  if (!closer || state.sCount[first] - state.blkIndent >= 4) return false;
  let markup = "";
  for (let n = first; n < Math.min(end, first + MOST_LINES) && lineAt(n); n++) {
    markup += (markup && "\n") + lineAt(n);
    const closedAt = markup.indexOf(closer, 2);
    if (closedAt < 0) continue;
    if (closedAt + 2 < markup.length) return false; // text follows it
    if (isProbe) return true;
    const fields = { content: markup.slice(2, -2), markup, meta: { isDisplay: true } };
    Object.assign(state.push("formula", "", 0), fields, { map: [first, n + 1] });
    state.line = n + 1;
    return true;
  }
  return false;
}

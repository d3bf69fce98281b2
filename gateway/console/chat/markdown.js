// Markdown as elements. The libraries only split text into tokens, and each element is made here,
// so no string is ever parsed as markup and there is nothing to sanitise.

import { element, fromTemplate } from "../dom.js";
import hljs from "../vendor/highlight.js";
import MarkdownIt from "../vendor/markdown-it.js";
import { drawFormula, findFormulas } from "./formulas.js";

const LONGEST_HIGHLIGHTED = 20_000; // characters; some grammars are quadratic
const DEEPEST = 100; // elements within each other, which a model in a loop can exceed
const HEADINGS = { h1: "h4", h2: "h4", h3: "h5", h4: "h6", h5: "h6" }; // under the page's own

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true }).use(findFormulas);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

const LEAVES = {
  inline: (token) => nodesOf(token.children),
  softbreak: () => [element("br")],
  hardbreak: () => [element("br")],
  hr: () => [element("hr")],
  code_inline: (token) => [element("code", {}, token.content)],
  code_block: (token) => [codeBlock(token)],
  fence: (token) => [codeBlock(token)],
  formula: (token) => [drawFormula(token)],
  // It is a link, because fetching it would tell its host what the model put in the address.
  image: (token) => [link(token.attrGet("src"), `[image: ${token.content || "open"}]`)],
};

const sources = new WeakMap(); // of each drawn text, and of each of its blocks

/** As a text grows, what it had stays in place, and so do a selection and the keyboard's focus. */
export function setMarkdown(parent, text) {
  if (sources.get(parent) === text) return;
  sources.set(parent, text);
  const environment = {};
  const blocks = blocksOf(parser.parse(text, environment));
  const [lines, references] = [text.split(/\r\n?|\n/), JSON.stringify(environment.references)];
  for (const [index, tokens] of blocks.entries()) {
    const [old, source] = [parent.children[index], lines.slice(...tokens[0].map).join("\n")];
    if (old && sources.get(old) === source + references) continue;
    const made = blockOf(tokens, source);
    if (old) update(old, made);
    else parent.append(made);
    sources.set(parent.children[index], source + references);
  }
  while (parent.children.length > blocks.length) parent.lastElementChild.remove();
}

/** Close a code block that a text ends in, so that what follows the text is not code. */
export function withFenceClosed(text) {
  const last = parser.parse(`${text}\n\nmore`, {}).at(-1);
  return last.type === "fence" ? `${text.trimEnd()}\n${last.markup}` : text;
}

function blocksOf(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

/** One that is too deep or too long to build is shown as it was written. */
function blockOf(tokens, source) {
  try {
    return nodesOf(tokens)[0];
  } catch (error) {
    if (error instanceof RangeError) return codeBlock({ info: "", content: source });
    throw error;
  }
}

function checkDepth(depth) {
  if (depth > DEEPEST) throw new RangeError("the elements are too deep");
}

function nodesOf(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    checkDepth(open.length);
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(...(LEAVES[token.type]?.(token) ?? [token.content]));
  }
  return Array.from(open[0].childNodes);
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(HEADINGS[token.tag] ?? token.tag);
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  if (token.attrGet("style")) made.dataset.align = token.attrGet("style").split(":")[1];
  return made;
}

function link(href, ...children) {
  if (!parser.validateLink(href)) return element("span", {}, ...children); // an empty one passes
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, ...children);
}

function codeBlock({ info, content }) {
  const [block, [language]] = [fromTemplate("code"), info.trim().split(/\s/)];
  const code = content.replace(/\n$/, "");
  const known = hljs.getLanguage(language) && code.length <= LONGEST_HIGHLIGHTED;
  // The tree of scopes, from which the library would write its HTML.
  const tree = known ? hljs.highlight(code, { language })._emitter.root : code;
  block.querySelector(".language").append(language);
  block.querySelector("code").append(scoped(tree));
  return block;
}

function scoped(node, depth = 0) {
  checkDepth(depth);
  if (typeof node === "string") return node;
  const span = element("span", {}, ...node.children.map((child) => scoped(child, depth + 1)));
  if (node.scope) span.dataset.scope = node.scope.split(".")[0];
  return span;
}

/** Make `old` like `made`, changing as little of it as will do. */
function update(old, made) {
  if (old.nodeName === "BUTTON" && made.nodeName === "BUTTON") return; // it may say "Copied"
  if (old instanceof Text && made instanceof Text && made.data.startsWith(old.data)) {
    return old.appendData(made.data.slice(old.length));
  }
  if (!old.cloneNode().isEqualNode(made.cloneNode())) return old.replaceWith(made);
  const [olds, mades] = [Array.from(old.childNodes), Array.from(made.childNodes)];
  for (const [index, child] of mades.entries()) {
    if (!olds[index]) old.append(child);
    else if (!olds[index].isEqualNode(child)) update(olds[index], child);
  }
  for (const child of olds.slice(mades.length)) child.remove();
}

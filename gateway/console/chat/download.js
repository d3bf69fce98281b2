// A chat as a Markdown file, with all that the page says about it.

import { announce, element } from "../dom.js";
import { counted } from "../format.js";
import { adviceOn } from "./advice.js";
import { draftsOf } from "./drafts.js";
import { withFenceClosed } from "./markdown.js";
import { pathTo } from "./turns.js";

const NAME_CHARACTERS = 60;
const MARKS = {
  running: "This reply was still being written.",
  stopped: "This reply was stopped.",
  length: "This reply hit the token limit.",
};

export function download(chat) {
  const title = chat.turns.length ? chat.title.replace(/\s+/g, " ") : "New chat";
  const words = title.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["chat"];
  const name = `${Array.from(words.join("-")).slice(0, NAME_CHARACTERS).join("")}.md`;
  const text = [`# ${title}`, ...blocksOfChat(chat)].filter(Boolean).join("\n\n");
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "text/markdown" }));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
  announce(`Downloaded ${name}.`);
}

function* blocksOfChat(chat) {
  for (const [index, turn] of chat.path.entries()) {
    if (index && index === chat.skipped) yield mark("The turns above are no longer sent.");
    yield* blocksOfTurn(turn, index, "");
  }
  for (const draft of draftsOf(chat.id)) {
    yield* blocksOfMessage(draft.edit ? "Unsent edit" : "Draft", draft.text, draft.images);
  }
  const others = chat.turns.filter((turn) => !chat.path.includes(turn));
  if (others.length) yield "# Other versions";
  for (const turn of others) {
    const index = pathTo(turn).length - 1;
    yield* blocksOfTurn(turn, index, ` (turn ${index + 1})`);
  }
}

function* blocksOfTurn(turn, index, place) {
  if ("system" in turn) yield* blocksOfMessage("System prompt", turn.system || mark("None."), []);
  yield* blocksOfMessage(`You${place}`, turn.question, turn.images);
  yield `## ${turn.model || "Reply"}`;
  yield turn.reasoning && `${mark("Reasoning")}\n\n${turn.reasoning.trim()}`.replace(/^/gm, "> ");
  yield withFenceClosed(turn.answer);
  yield mark(adviceOn(turn, { index }).text || MARKS[turn.state]);
}

function* blocksOfMessage(heading, text, images) {
  yield `## ${heading}`;
  yield images.length && mark(`With ${counted(images.length, "image")}, not in this file.`);
  yield withFenceClosed(text);
}

const mark = (text) => text && `*${text}*`;

// Turns: a question and its reply. A chat's turns form a tree, and each is a record of its own.
//
// Editing or regenerating adds a turn beside the old one, as another version of it. So nothing
// that a user asked or a model wrote is overwritten, even if two tabs ask at the same time.

import { Records } from "../storage.js";

// A turn's `state`. Of two accounts of the same bytes, the one with the higher rank is kept.
const RANKS = { running: 0, reconnecting: 0, failed: 1, stopped: 2, length: 3, finished: 3 };

export const NO_REPLY = {
  model: "",
  reasoning: "",
  answer: "",
  timings: null,
  state: "running",
  problem: null, // why it failed; advice.js lists the kinds
  keyName: "", // the server's name for the key that asked, which alone can read its stream
  offset: 0, // the bytes of its stream that the fields above account for
  readAt: 0, // when a tab last said that it reads the stream, in Unix milliseconds
};

export const turns = new Records("turn", { version: 2, isValid: isTurn, merge: mergeTurns });

/** Whether more of its reply may come. */
export const isOpen = ({ state }) => state === "running" || state === "reconnecting";

export const hasReply = ({ answer, reasoning }) => Boolean(answer || reasoning);

/** Whether its question would make each later request fail, and so is left out of them. */
export const isLeftOut = (turn) =>
  !hasReply(turn) && ["overflow", "images"].includes(turn.problem?.kind);

/** A load balancer hashes the part before `::`, which keeps a chat where its prompt is cached. */
export const streamOf = ({ chat, id }) => `${chat}::${id}`;

/** The turns that lead to one, and that one last. */
export function pathTo(turn) {
  const path = new Set();
  for (let each = turn; each && !path.has(each); each = turns.get(each.parent)) path.add(each);
  return Array.from(path).reverse();
}

/** The system prompt of a path's last turn. A turn has a `system` only if that has changed. */
export const systemOf = (path) => path.findLast((turn) => "system" in turn)?.system ?? "";

/** Return the account of a reply that has more of its stream. A stop holds, whoever made it. */
export function mergeTurns(older, newer) {
  const lead = newer.offset - older.offset || RANKS[newer.state] - RANKS[older.state];
  const [behind, ahead] = lead >= 0 ? [older, newer] : [newer, older];
  if (behind.state === "stopped" && isOpen(ahead)) return { ...ahead, state: "stopped" };
  return ahead;
}

function isTurn({ chat, question, answer, reasoning, images, state, offset }) {
  const hasTexts = [chat, question, answer, reasoning].every((text) => typeof text === "string");
  return hasTexts && Array.isArray(images) && state in RANKS && Number.isInteger(offset);
}

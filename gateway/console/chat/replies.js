// Which tab reads which reply. One tab reads a stream and saves it, and the others show what it
// saves. If that tab closes or falls silent, another takes the stream over.

import { isLocked, nameOfKey } from "../key.js";
import { Reader } from "./reader.js";
import { orderStop } from "./stops.js";
import { isOpen, streamOf, turns } from "./turns.js";

const TICK_MS = 1000;
const ABANDONED_MS = 8000; // since its reader last saved it

const readers = new Map(); // by the turn's id
let listeners = {};
let ticker = 0;

/** `onNews` is called as a reply changes, and `onEnd` with a turn that this tab has read. */
export function startReplies({ onNews, onEnd }) {
  listeners = { onNews, onEnd };
  ticker = setInterval(tick, TICK_MS);
  tick();
  turns.watch(obeyOtherTabs);
  addEventListener("pagehide", () => {
    clearInterval(ticker);
    for (const reader of readers.values()) reader.leave();
  });
}

/** Ask for the reply to a new turn. Resolves once it has ended, however it did. */
export const fetchReply = (turn) => follow(turn, (reader) => reader.send());

/** End a reply here, in the other tabs, and on the server. */
export function stopReply(turn) {
  const problem = turn.state === "reconnecting" ? { kind: "cut" } : null;
  readers.get(turn.id)?.cancel();
  turns.put({ ...turn, state: "stopped", problem });
  orderStop(streamOf(turn));
}

async function follow(turn, read) {
  const reader = new Reader(turn, listeners.onNews);
  readers.set(turn.id, reader);
  await read(reader);
  readers.delete(turn.id);
  const latest = turns.get(turn.id);
  if (latest && !isOpen(latest)) listeners.onEnd(latest);
}

function tick() {
  for (const reader of readers.values()) reader.tick();
  if (isLocked()) return;
  for (const turn of turns.all().filter(needsReader)) {
    const reopened = isOpen(turn) ? turn : { ...turn, state: "reconnecting", problem: null };
    follow(reopened, (reader) => reader.resume());
  }
}

/** Whether its reader is gone, or a tab with another key has left it to this tab's key. */
function needsReader(turn) {
  if (readers.has(turn.id)) return false;
  if (turn.problem?.kind === "otherKey") return turn.keyName === nameOfKey();
  return isOpen(turn) && !(Math.abs(Date.now() - turn.readAt) < ABANDONED_MS);
}

/** The tab that stopped a reply may have another key, so its reader gives the order too. */
function obeyOtherTabs() {
  for (const [id, reader] of readers) {
    if (reader.isCancelled || (turns.get(id) && turns.get(id).state !== "stopped")) continue;
    reader.cancel();
    orderStop(reader.stream);
  }
}

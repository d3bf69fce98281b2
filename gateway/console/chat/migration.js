// Converts the chats of version 1, which were one record each, to the records of version 2.

import { Records, newId } from "../storage.js";
import { choices } from "./chats.js";
import { CLOSED_PAGE, drafts, isDraft } from "./drafts.js";
import { NO_REPLY, turns } from "./turns.js";

const STATES = { stop: "finished", length: "length", stopped: "stopped" };

export const oldChats = new Records("conversation", { version: 1, isValid: isOldChat });
const oldDrafts = new Records("draft", { version: 1, isValid: isDraft });

/** An old record is deleted only once the browser has taken all of its new ones. */
export function migrate() {
  for (const chat of oldChats.all()) deleteAfter(convertChat(chat), oldChats, chat.id);
  for (const draft of oldDrafts.all()) deleteAfter(convertDraft(draft), oldDrafts, draft.id);
}

async function deleteAfter(writes, records, id) {
  if ((await Promise.all(writes)).every(Boolean)) records.delete(id);
}

/** The ids are the same each time, so a second tab or a second try adds no copies. */
const turnId = (chat, index) => (index >= 0 ? `${chat}-${index}` : null);

function convertChat({ id: chat, updated, skipped, turns: oldTurns }) {
  const converted = oldTurns.map(({ ending, problem, ...fields }, index) => ({
    ...NO_REPLY,
    ...fields,
    id: turnId(chat, index),
    chat,
    parent: turnId(chat, index - 1),
    created: updated,
    skipped: Math.min(skipped, index),
    state: STATES[ending] ?? "failed",
    problem: STATES[ending] ? null : (problem ?? { kind: "cut" }),
  }));
  const writes = converted.filter(({ id }) => !turns.get(id)).map((turn) => turns.put(turn));
  const chosen = { id: chat, skipped: turnId(chat, skipped - 1) };
  if (!choices.get(chat)) writes.push(choices.put(chosen));
  return writes;
}

function convertDraft({ id: chat, text, images, edit }) {
  const messages = text || images.length ? [{ text, images, edit: null }] : [];
  if (edit && isDraft(edit)) {
    const place = { turn: turnId(chat, edit.index), parent: turnId(chat, edit.index - 1) };
    messages.push({ text: edit.text, images: edit.images, edit: place });
  }
  const common = { chat, holder: CLOSED_PAGE, updated: Date.now() / 1000 };
  return messages.map((message) => drafts.put({ id: newId(), ...common, ...message }));
}

function isOldChat({ turns: oldTurns }) {
  const isOldTurn = (turn) =>
    Array.isArray(turn?.images) &&
    [turn.question, turn.answer, turn.reasoning].every((text) => typeof text === "string");
  return Array.isArray(oldTurns) && oldTurns.every(isOldTurn);
}

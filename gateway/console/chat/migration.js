// Converts the chats of version 1, which were one record each, to the records of version 2.

import { Records, newId, whenSaved } from "../storage.js";
import { choices } from "./chats.js";
import { CLOSED_PAGE, drafts, isDraft } from "./drafts.js";
import { NO_REPLY, turns } from "./turns.js";

const STATES = { stop: "finished", length: "length", stopped: "stopped" };

export const oldChats = new Records("conversation", { version: 1, isValid: isOldChat });
const oldDrafts = new Records("draft", { version: 1, isValid: isDraft });

/**
 * An old record is deleted only once the browser has taken all of its new ones. That comes before
 * the next is converted, so the conversion needs free room for only one chat.
 */
export function migrate() {
  for (const draft of oldDrafts.all()) {
    convertDraft(draft);
    whenSaved(() => oldDrafts.delete(draft.id));
  }
  const sized = oldChats.all().map((chat) => ({ chat, size: JSON.stringify(chat).length }));
  for (const { chat } of sized.sort((a, b) => a.size - b.size)) {
    convertChat(chat);
    whenSaved(() => oldChats.delete(chat.id));
  }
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
  for (const turn of converted) if (!turns.get(turn.id)) turns.put(turn);
  if (!choices.get(chat)) choices.put({ id: chat, skipped: turnId(chat, skipped - 1) });
}

function convertDraft({ id: chat, text, images, edit }) {
  const messages = text || images.length ? [{ text, images, edit: null }] : [];
  if (edit && isDraft(edit)) {
    const place = { turn: turnId(chat, edit.index), parent: turnId(chat, edit.index - 1) };
    messages.push({ text: edit.text, images: edit.images, edit: place });
  }
  const common = { chat, holder: CLOSED_PAGE, updated: Date.now() / 1000 };
  for (const message of messages) drafts.put({ id: newId(), ...common, ...message });
}

function isOldChat({ turns: oldTurns }) {
  const isOldTurn = (turn) =>
    Array.isArray(turn?.images) &&
    [turn.question, turn.answer, turn.reasoning].every((text) => typeof text === "string");
  return Array.isArray(oldTurns) && oldTurns.every(isOldTurn);
}

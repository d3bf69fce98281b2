// Chats: their titles, the version of each turn that they show, and which chat this tab has open.

import { Records, newId, retrySaving, stored } from "../storage.js";
import { NEW_CHAT, drafts } from "./drafts.js";
import { deleteImage } from "./images.js";
import { NO_REPLY, hasReply, isOpen, pathTo, systemOf, turns } from "./turns.js";

const TITLE_CHARACTERS = 100;

/**
 * What the user has chosen for a chat: its `title`, a turn on the `shown` path, and the last turn
 * that is `skipped`. A chat exists for as long as it has turns, with or without this record.
 */
export const choices = new Records("chat", { version: 2 });
const opened = stored("sessionStorage", `conversation ${location.pathname}`);

/** A chat as it is now. Make another to see any change. */
class Chat {
  #children;

  constructor(id, members) {
    this.id = id;
    this.turns = members.toSorted((a, b) => a.created - b.created);
    this.#children = Map.groupBy(this.turns, parentOf);
    const chosen = choices.get(id) ?? {};
    this.path = this.#pathThrough(turns.get(chosen.shown));
    this.skipped = this.path.findIndex((turn) => turn.id === chosen.skipped) + 1;
    this.updated = this.turns.at(-1)?.created ?? 0;
    const asked = this.path[0]?.question.trim().slice(0, TITLE_CHARACTERS);
    this.title = chosen.title || asked || "An image";
  }

  get openTurns() {
    return this.turns.filter(isOpen);
  }

  /** Whether more of a reply may come. The next message waits, because it is sent with that. */
  get isBusy() {
    return this.turns.some(isOpen);
  }

  /** The turn and its other versions, oldest first. */
  versionsOf(turn) {
    return this.#children.get(parentOf(turn)) ?? [turn];
  }

  /** How many turns would follow this one, if it were shown. */
  countAfter(turn) {
    return this.#pathThrough(turn).length - pathTo(turn).length;
  }

  /** With an empty title, it is called by its first question again. */
  rename(title) {
    choices.update(this.id, { title: title.trim().slice(0, TITLE_CHARACTERS) });
  }

  show(turn) {
    choices.update(this.id, { shown: turn.id });
  }

  #pathThrough(turn) {
    const path = new Set(pathTo(turn));
    let next = this.#children.get(turn?.id ?? null)?.at(-1);
    for (; next && !path.has(next); next = this.#children.get(next.id)?.at(-1)) path.add(next);
    return Array.from(path);
  }
}

/** A turn whose parent is damaged is shown as a first turn. */
const parentOf = (turn) => (turns.get(turn.parent) ? turn.parent : null);

/** The latest first. */
export function allChats() {
  const members = Map.groupBy(turns.all(), ({ chat }) => chat);
  return Array.from(members, (entry) => new Chat(...entry)).sort((a, b) => b.updated - a.updated);
}

/** The chat with this id, or the new chat if that has no turns. */
export function chatById(id) {
  const members = turns.all().filter(({ chat }) => chat === id);
  return new Chat(members.length ? id : NEW_CHAT, members);
}

export const currentChat = () => chatById(opened.value);

/** The id of the chat that this tab had open before a reload, if it had one. */
export const lastOpened = () => opened.value;

export function openChat(id) {
  opened.value = id;
}

/** Add a turn after `parent`, which is null for a first turn, and open its chat at it. */
export function addTurn(chat, parent, { system, ...fields }) {
  const turn = {
    id: newId(),
    chat: chat.id === NEW_CHAT ? newId() : chat.id,
    parent: parent?.id ?? null,
    created: Math.max(Date.now() / 1000, chat.updated + 0.001), // a clock may be set back
    ...(system !== systemOf(pathTo(parent)) && { system }),
    ...NO_REPLY,
    readAt: Date.now(),
    ...fields,
  };
  turns.put(turn);
  choices.update(turn.chat, { shown: turn.id });
  openChat(turn.chat);
  for (const other of chat.turns) {
    if (isFailedTry(turns.get(other.id), turn) && !chat.countAfter(other)) turns.delete(other.id);
  }
  return turn;
}

/** Whether an older turn holds nothing but the new turn's own question. */
function isFailedTry(older, turn) {
  const asked = ({ parent, question, images }) => JSON.stringify([parent, question, images]);
  return !isOpen(older) && !hasReply(older) && asked(older) === asked(turn);
}

/** Skip, from now on, the turns that this turn's request skipped. */
export function keepSkipping(turn) {
  choices.update(turn.chat, { skipped: pathTo(turn)[turn.skipped - 1]?.id });
}

/** Delete a chat's turns. The drafts that other tabs have for it move to their new chats. */
export async function deleteChat(chat) {
  for (const turn of chat.turns) turns.delete(turn.id);
  choices.delete(chat.id);
  await releaseImages(chat.turns.flatMap(({ images }) => images));
}

/** Delete those of these images that no turn or draft has. */
export async function releaseImages(ids) {
  const used = new Set([...turns.all(), ...drafts.all()].flatMap(({ images }) => images));
  await Promise.all(ids.filter((id) => !used.has(id)).map(deleteImage));
  await retrySaving();
}

// The conversations and their drafts, as this browser keeps them.

import {
  newId,
  readRecord,
  recordIds,
  retrySaving,
  stored,
  watchRecords,
  writeRecord,
} from "../storage.js";
import { deleteImage } from "./images.js";

const UNSENT = "new"; // the id of the conversation that has only a draft
const NO_REPLY = { model: "", reasoning: "", answer: "", timings: null, ending: "", problem: null };

const opened = stored("sessionStorage", `conversation ${location.pathname}`);
const kept = new Map(); // by id
let unsent, current;

/** A turn is a `question` and its `images`, with the fields of a reply. */
export const newTurn = (question, images) => ({ question, images, ...NO_REPLY });

class Conversation {
  turns = [];
  skipped = 0; // the first turns, which are no longer sent
  updated = 0;
  running = null; // the AbortController of its last turn's request

  constructor(id) {
    this.id = id;
    const draft = readRecord("draft", id);
    // `edit` is like a draft, for the question at its `index`.
    this.draft = isMessage(draft) ? draft : { text: "", images: [], edit: null };
  }

  get title() {
    return this.turns[0]?.question.trim().slice(0, 100) || "An image";
  }

  get images() {
    const messages = [...this.turns, this.draft, this.draft.edit];
    return messages.flatMap((message) => message?.images ?? []);
  }

  save() {
    if (kept.get(this.id) !== this) return; // deleted while its reply ran
    this.updated = Date.now() / 1000;
    const { updated, skipped, turns } = this;
    writeRecord("conversation", this.id, { updated, skipped, turns });
  }

  saveDraft() {
    const { text, images, edit } = this.draft;
    writeRecord("draft", this.id, text || images.length || edit ? this.draft : null);
  }
}

/** `onChange` is called when another tab changes one. Returns how many could not be read. */
export function loadConversations(onChange) {
  const nUnreadable = recordIds("conversation").filter((id) => !load(id)).length;
  unsent = new Conversation(UNSENT);
  current = kept.get(opened.value) ?? (opened.value ? unsent : (conversations()[0] ?? unsent));
  watchRecords("conversation", (id) => {
    const ours = kept.get(id);
    // Both tabs are writing to it, so each keeps a copy of its own.
    if (ours?.running) rename(ours);
    if (!load(id) && kept.delete(id) && current.id === id) open(unsent);
    onChange();
  });
  return nUnreadable;
}

export const currentConversation = () => current;

/** The latest first. */
export const conversations = () => Array.from(kept.values()).sort((a, b) => b.updated - a.updated);

/** With no conversation, a new one. */
export function open(conversation = unsent) {
  current = conversation;
  opened.value = current.id;
}

/**
 * The conversation in which a question takes the place of the turn at `index`. That is a copy if
 * later turns would be lost.
 */
export function continueAt(index) {
  const before = current;
  if (index < before.turns.length - 1) {
    open(new Conversation(newId()));
    current.turns = structuredClone(before.turns.slice(0, index));
    kept.set(current.id, current);
  } else if (before === unsent) {
    rename(unsent);
    unsent = new Conversation(UNSENT);
  }
  current.turns.length = index;
  current.skipped = Math.min(before.skipped, index);
  return current;
}

export async function deleteConversation(conversation) {
  conversation.running?.abort();
  kept.delete(conversation.id);
  if (conversation === current) open();
  for (const kind of ["conversation", "draft"]) writeRecord(kind, conversation.id, null);
  await releaseImages(conversation.images);
}

/** Delete those of these that nothing shows any more. */
export async function releaseImages(ids) {
  const used = new Set([unsent, ...kept.values()].flatMap((each) => each.images));
  await Promise.all(ids.filter((id) => !used.has(id)).map(deleteImage));
  await retrySaving();
}

function rename(conversation) {
  kept.delete(conversation.id);
  writeRecord("draft", conversation.id, null);
  kept.set((conversation.id = newId()), conversation);
  conversation.saveDraft();
  if (conversation === current) open(conversation);
}

function load(id) {
  const { turns, skipped, updated } = readRecord("conversation", id) ?? {};
  if (!Array.isArray(turns) || !turns.every(isTurn)) return false;
  if (!kept.has(id)) kept.set(id, new Conversation(id));
  Object.assign(kept.get(id), { turns, skipped, updated });
  return true;
}

const isMessage = (draft) => typeof draft?.text === "string" && Array.isArray(draft.images);

const isTurn = (turn) =>
  Array.isArray(turn?.images) &&
  [turn.question, turn.answer, turn.reasoning].every((text) => typeof text === "string");

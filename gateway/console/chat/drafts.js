// Messages that have not been sent. Each is a record of its own, which only its holder writes.
//
// A draft has the `chat` that it is for, its `text` and `images`, and a `holder`. If it is an
// `edit`, that names the `turn` of which it will be a version, and that turn's `parent`.

import { Records, newId, stored } from "../storage.js";
import { turns } from "./turns.js";

export const NEW_CHAT = "new"; // the id of the chat that has no turn yet

// The holders
const THIS_PAGE = newId();
export const CLOSED_PAGE = "closed"; // the next tab to open the chat takes it up
const SET_ASIDE = "aside"; // it waits until the user asks for it

export const drafts = new Records("unsent", { version: 2, isValid: isDraft });

export function startDrafts() {
  // A page that crashed, or that the browser discarded, had no `pagehide`. A duplicate of a tab
  // has its session storage too, but there the last page is still open.
  const lastPage = stored("sessionStorage", `page ${location.pathname}`);
  const [navigation] = performance.getEntriesByType("navigation");
  if (document.wasDiscarded || navigation?.type === "reload") releaseDrafts(lastPage.value);
  lastPage.value = THIS_PAGE;
  addEventListener("pagehide", () => releaseDrafts(THIS_PAGE));
}

function releaseDrafts(page) {
  for (const { id } of drafts.all().filter(({ holder }) => holder === page)) {
    drafts.update(id, { holder: CLOSED_PAGE, updated: Date.now() / 1000 });
  }
}

/** What this tab's composer shows: an edit, or else the draft, or else a blank. */
export function shownDraft(chatId) {
  const held = draftsOf(chatId).filter(isHeld);
  const blank = { id: newId(), chat: chatId, text: "", images: [], edit: null };
  return held.find(({ edit }) => edit) ?? held[0] ?? blank;
}

/** The chat's drafts that other tabs hold, or that were set aside. */
export function otherDrafts(chatId) {
  const all = draftsOf(chatId);
  const held = all.filter(isHeld);
  const own = [held.find(({ edit }) => edit), held.find(({ edit }) => !edit)];
  return all.filter((draft) => !own.includes(draft));
}

/** The latest first. The drafts of a chat that was deleted belong to the new chat. */
export function draftsOf(chatId) {
  const existing = new Set(turns.all().map(({ chat }) => chat));
  return drafts
    .all()
    .map((draft) => (existing.has(draft.chat) ? draft : { ...draft, chat: NEW_CHAT, edit: null }))
    .filter(({ chat }) => chat === chatId)
    .sort((a, b) => b.updated - a.updated);
}

/** Write a draft as this tab's own. */
export function saveDraft(draft) {
  if (!(draft.text || draft.images.length || draft.edit)) return drafts.delete(draft.id);
  drafts.put({ ...draft, holder: THIS_PAGE, updated: Date.now() / 1000 });
}

/** Take up the draft and the edit that a page left last, as after a reload. */
export function adoptDrafts(chatId) {
  for (const isEdit of [false, true]) {
    const alike = draftsOf(chatId).filter(({ edit }) => Boolean(edit) === isEdit);
    const left = alike.find(({ holder }) => holder === CLOSED_PAGE);
    if (left && !alike.some(isHeld)) saveDraft(left);
  }
}

/** Put a draft into this tab's composer. Whatever it displaces there is set aside. */
export function takeDraft(draft) {
  for (const held of draftsOf(draft.chat).filter(isHeld)) {
    if (held.edit || !draft.edit) setAside(held);
  }
  saveDraft(draft);
}

/** Take a draft out of the composer. An edit that has changed nothing is dropped. */
export function setAside(draft) {
  const turn = turns.get(draft.edit?.turn);
  const isUnchanged = turn?.question === draft.text && `${turn.images}` === `${draft.images}`;
  if (isUnchanged || !(draft.text || draft.images.length)) drafts.delete(draft.id);
  else drafts.put({ ...draft, holder: SET_ASIDE });
}

/** Delete a chat's drafts, but for those in another tab's composer. Return their images. */
export function deleteDrafts(chatId) {
  const holders = [THIS_PAGE, CLOSED_PAGE, SET_ASIDE];
  const doomed = draftsOf(chatId).filter(({ holder }) => holders.includes(holder));
  for (const { id } of doomed) drafts.delete(id);
  return doomed.flatMap(({ images }) => images);
}

export const isSetAside = ({ holder }) => holder === SET_ASIDE;

const isHeld = ({ holder }) => holder === THIS_PAGE;

export function isDraft({ text, images }) {
  return typeof text === "string" && Array.isArray(images);
}

// The chat: what its buttons do, and when it is drawn.
//
// Its state is in stored records: turns.js, chats.js, drafts.js and stops.js have one kind each.
// An action changes records, and `draw` shows them, whichever tab has changed them.

import { announce, byId, onActions, onPress, setText } from "../dom.js";
import { counted } from "../format.js";
import { isLocked } from "../key.js";
import { newId } from "../storage.js";
import { adviceOn } from "./advice.js";
import {
  addTurn,
  allChats,
  chatById,
  choices,
  currentChat,
  lastOpened,
  openChat,
} from "./chats.js";
import {
  currentDraft,
  drawComposer,
  focusComposer,
  setComposerNotice,
  startComposer,
} from "./composer.js";
import { copy } from "./copy.js";
import { NEW_CHAT, adoptDrafts, drafts, setAside, startDrafts, takeDraft } from "./drafts.js";
import { drawList, showList, startList } from "./list.js";
import { migrate, oldChats } from "./migration.js";
import {
  chooseModel,
  modelNamed,
  offerChoice,
  options,
  optionsAreValid,
  startOptions,
} from "./options.js";
import { fetchReply, startReplies, stopReply } from "./replies.js";
import { startSaving } from "./saving.js";
import { startStops } from "./stops.js";
import { drawTranscript, follow, startTranscript, stopFollowing } from "./transcript.js";
import { pathTo, turns } from "./turns.js";

const LEAST_REST_MS = 40;
const REST_FACTOR = 4; // a reply that is slow to draw is drawn less often
const invitation = byId("chat-hint").textContent;
let [timer, rest] = [0, LEAST_REST_MS];
let isReachable = false; // whether the server has answered since anything last failed

const turnOf = (button) => turns.get(button.closest(".turn").dataset.id);

const ACTIONS = {
  "copy-code": (button) => copy(button, button.closest(".code").querySelector("code").textContent),
  copy: (button) => copy(button, turnOf(button).answer),
  edit: (button) => beginEdit(turnOf(button)),
  retry: (button) => askAgain(turnOf(button)),
  shorten: (button) => shorten(turnOf(button)),
  anew: (button) => ask(chatById(NEW_CHAT), null, turnOf(button)),
  older: (button) => showVersion(turnOf(button), -1),
  newer: (button) => showVersion(turnOf(button), 1),
  restore: () => {
    choices.update(currentChat().id, { skipped: null });
    announce("All turns are sent again.");
    draw();
  },
};

export function startChat() {
  startSaving();
  migrate();
  openChat(lastOpened() || (allChats()[0]?.id ?? NEW_CHAT));
  startDrafts();
  adoptDrafts(currentChat().id);
  reportUnreadable();
  startOptions();
  startTranscript();
  startComposer({ onSend: send, onChange: draw });
  startList((wasChosen) => {
    setComposerNotice("");
    draw();
    if (!wasChosen) return;
    follow();
    focusComposer();
  });
  startStops(drawSoon);
  startReplies({ onNews: drawSoon, onEnd: reportEnd });
  for (const records of [turns, choices, drafts]) records.watch(drawSoon);
  onActions(byId("turns"), ACTIONS);
  onPress(byId("stop"), stop);
  onPress(byId("cancel-edit"), cancelEdit);
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing || event.target.closest?.("dialog")) return;
    if (currentDraft().edit) cancelEdit();
    else stop();
  });
  draw();
}

export function offerModels(snapshot) {
  const able = snapshot.models.filter(({ purpose }) => purpose === "completion");
  isReachable = true;
  offerChoice(able);
  setText(byId("chat-hint"), able.length ? invitation : "No model here can chat.");
  draw();
}

export function noteOutage() {
  isReachable = false;
  draw();
}

function reportUnreadable() {
  const those = [
    oldChats.nUnreadable && counted(oldChats.nUnreadable, "stored chat"),
    turns.nUnreadable && counted(turns.nUnreadable, "stored turn"),
  ].filter(Boolean);
  if (!those.length) return;
  setComposerNotice(`Left as it is: ${those.join(" and ")}, damaged or from a later release.`);
}

function send() {
  const [chat, { id, text, images, edit }] = [currentChat(), currentDraft()];
  const { model } = options();
  if (!(text.trim() || images.length)) return;
  if (images.length && modelNamed(model)?.readsImages === false) {
    return setComposerNotice(`${model} reads no images. Remove them, or choose another model.`);
  }
  const parent = edit ? turns.get(edit.parent) : chat.path.at(-1);
  if (!ask(chat, parent, { question: text, images })) return;
  drafts.delete(id);
  draw();
}

/** Add a turn after `parent`. Returns the promise of its id once it has ended, or null. */
function ask(chat, parent, { question, images }, skipped = null) {
  if (chat.isBusy || !optionsAreValid()) return null;
  const { model, system } = options();
  const lastSkipped = chat.path[chat.skipped - 1];
  skipped ??= Math.min(pathTo(lastSkipped).length, pathTo(parent).length);
  const turn = addTurn(chat, parent, { question, images, model, system, skipped });
  if (model) chooseModel(model);
  if (byId("turns").contains(document.activeElement)) focusComposer(); // the button is going
  setComposerNotice("");
  showList(false);
  announce("Waiting for the reply.");
  const replying = fetchReply(turn);
  draw();
  follow();
  return replying.then(() => turn.id);
}

const askAgain = (turn, skipped) => ask(chatById(turn.chat), turns.get(turn.parent), turn, skipped);

/** Leave out half of the earlier turns at a time, so that the rest stays cached for long. */
async function shorten(first) {
  const nEarlier = pathTo(first).length - 1;
  let turn = first;
  do {
    const skipped = turn.skipped + Math.ceil((nEarlier - turn.skipped) / 2);
    turn = turns.get(await askAgain(turn, skipped));
    if (turn?.chat !== currentChat().id) return;
  } while (turn.problem?.kind === "overflow" && turn.skipped < nEarlier);
}

function stop() {
  const { openTurns } = currentChat();
  if (!openTurns.length) return;
  openTurns.forEach(stopReply);
  announce("Stopped.");
  draw();
}

/** A screen reader hears a reply once it is whole, and not token by token. */
function reportEnd(turn) {
  if (turn.problem?.kind === "offline") isReachable = false;
  draw();
  if (turn.state === "stopped") return;
  announce(adviceOn(turn, { index: pathTo(turn).length - 1, isLast: true }).text || turn.answer);
}

function beginEdit({ id, chat, parent, question, images }) {
  if (currentDraft().edit?.turn !== id) {
    takeDraft({ id: newId(), chat, text: question, images, edit: { turn: id, parent } });
  }
  draw();
  focusComposer();
}

function cancelEdit() {
  setAside(currentDraft());
  announce("The edit is cancelled.");
  draw();
  focusComposer();
}

function showVersion(turn, step) {
  const chat = chatById(turn.chat);
  const versions = chat.versionsOf(turn);
  const index = versions.indexOf(turn) + step;
  if (!versions[index]) return;
  chat.show(versions[index]);
  announce(`Version ${index + 1} of ${versions.length}.`);
  stopFollowing();
  draw();
}

function drawSoon() {
  timer ||= setTimeout(draw, rest);
}

function draw() {
  const [started, chat] = [performance.now(), currentChat()];
  clearTimeout(timer);
  drawComposer(chat);
  drawList(chat);
  const edited = currentDraft().edit?.turn;
  drawTranscript(chat, { edited, isReachable: isReachable && !isLocked() });
  [timer, rest] = [0, Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - started))];
}

// The chat: what its buttons do, and when it is drawn.

import { announce, byId, onActions, onPress, setText } from "../dom.js";
import { counted } from "../format.js";
import { adviceOn } from "./advice.js";
import {
  drawComposer,
  focusComposer,
  messageOf,
  setComposerNotice,
  startComposer,
} from "./composer.js";
import {
  continueAt,
  currentConversation,
  loadConversations,
  newTurn,
  open,
  releaseImages,
} from "./conversations.js";
import { copy } from "./copy.js";
import { drawList, showList, startList } from "./list.js";
import { chooseModel, offerChoice, options, optionsAreValid, startOptions } from "./options.js";
import { fetchReply } from "./reply.js";
import { startSaving } from "./saving.js";
import { drawTranscript, follow, startTranscript } from "./transcript.js";

const LEAST_REST_MS = 40;
const REST_FACTOR = 4; // a reply that is slow to draw is drawn less often
const invitation = byId("chat-hint").textContent;
let models = new Map(); // that can chat, by name
let [timer, rest] = [0, LEAST_REST_MS];

const indexOf = (button) => Number(button.closest(".turn").dataset.index);
const turnOf = (button) => currentConversation().turns[indexOf(button)];

const ACTIONS = {
  "copy-code": (button) => copy(button, button.closest(".code").querySelector("code").textContent),
  copy: (button) => copy(button, turnOf(button).answer),
  edit: (button) => edit(indexOf(button)),
  retry: (button) => askAgain(indexOf(button)),
  shorten,
  anew: (button) => {
    const turn = turnOf(button);
    open();
    ask(0, turn.question, turn.images);
  },
  restore: () => {
    currentConversation().skipped = 0;
    currentConversation().save();
    draw();
  },
};

export function startChat() {
  const nUnreadable = loadConversations(draw);
  if (nUnreadable) {
    const those = counted(nUnreadable, "stored chat");
    setComposerNotice(`Left as it is: ${those}, damaged or from a later release.`);
  }
  startOptions();
  startSaving();
  startTranscript();
  startComposer(send);
  startList((chosen) => {
    setComposerNotice("");
    draw();
    if (!chosen) return;
    follow();
    focusComposer();
  });
  onActions(byId("turns"), ACTIONS);
  onPress(byId("stop"), stop);
  onPress(byId("cancel-edit"), () => edit(null));
  addEventListener("keydown", (event) => {
    const inDialog = event.target.closest?.("dialog");
    if (event.key === "Escape" && !event.isComposing && !inDialog) stop();
  });
  draw();
}

export function offerModels(snapshot) {
  const able = snapshot.models.filter(({ purpose }) => purpose === "completion");
  models = new Map(able.map((model) => [model.name, model]));
  offerChoice(able);
  setText(byId("chat-hint"), able.length ? invitation : "No model here can chat.");
  draw();
}

const stop = () => currentConversation().running?.abort();

function send() {
  const conversation = currentConversation();
  const { text, images, index = conversation.turns.length } = messageOf(conversation);
  const { model } = options();
  if (conversation.running || !(text.trim() || images.length) || !optionsAreValid()) return;
  if (images.length && models.get(model)?.readsImages === false) {
    return setComposerNotice(`${model} reads no images. Remove them, or choose another model.`);
  }
  if (conversation.draft.edit) conversation.draft.edit = null;
  else conversation.draft = { text: "", images: [], edit: null };
  conversation.saveDraft();
  // Another tab may have shortened the conversation since the edit began.
  ask(Math.min(index, conversation.turns.length), text, images);
}

/** With null, the edit is given up, and the draft comes back. */
function edit(index) {
  const conversation = currentConversation();
  const { turns, draft } = conversation;
  const [given, turn] = [draft.edit, turns[index]];
  const isChanged = given && given.text !== turns[given.index]?.question;
  if (given?.index === index) return focusComposer();
  if (isChanged && turn && !confirm("Give up the edit that you have begun?")) return;
  draft.edit = turn ? { index, text: turn.question, images: [...turn.images] } : null;
  conversation.saveDraft();
  releaseImages(given?.images ?? []);
  draw();
  focusComposer();
}

function askAgain(index) {
  const { question, images } = currentConversation().turns[index];
  return optionsAreValid() && ask(index, question, images);
}

/** Leave out half of the earlier turns at a time, so that the rest stays cached for long. */
async function shorten() {
  const conversation = currentConversation();
  const index = conversation.turns.length - 1;
  const overflows = () => conversation.turns[index].problem?.kind === "overflow";
  do {
    conversation.skipped += Math.ceil((index - conversation.skipped) / 2);
    await askAgain(index);
  } while (overflows() && conversation.skipped < index && conversation === currentConversation());
}

/** The question takes the place of the turn at `index`, if there is one. */
async function ask(index, question, images) {
  if (currentConversation().running) return;
  const [before, { model }] = [currentConversation().turns[index], options()];
  const conversation = continueAt(index);
  const turn = { ...newTurn(question, images), model };
  conversation.turns.push(turn);
  if (model) chooseModel(model);
  if (byId("turns").contains(document.activeElement)) focusComposer(); // the button is going
  setComposerNotice("");
  showList(false);
  announce("Waiting for the reply.");
  const replying = fetchReply(conversation, drawSoon);
  draw();
  follow();
  await replying;
  if (before?.answer && before.question === question && !(turn.answer || turn.reasoning)) {
    Object.assign(turn, before, { images, problem: turn.problem }); // better than no reply
  }
  conversation.save();
  releaseImages(before?.images ?? []);
  draw();
  // A screen reader hears the reply once it is whole, not token by token.
  const { text } = adviceOn(turn, { hasEarlier: index > conversation.skipped });
  announce(text || (turn.ending === "stopped" ? "Stopped." : turn.answer));
}

function drawSoon() {
  timer ||= setTimeout(draw, rest);
}

function draw() {
  const started = performance.now();
  clearTimeout(timer);
  drawComposer();
  drawList();
  drawTranscript(currentConversation(), (name) => models.get(name)?.meta?.n_ctx);
  [timer, rest] = [0, Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - started))];
}

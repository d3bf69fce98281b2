// The open chat on the page.

import { byId, setChildren, setNotice, setText, setUsable } from "../dom.js";
import { counted, duration, line, percent, short, whole } from "../format.js";
import { adviceOn } from "./advice.js";
import { drawImage } from "./images.js";
import { setMarkdown } from "./markdown.js";
import { modelNamed } from "./options.js";
import { isStopUndelivered } from "./stops.js";
import { streamOf } from "./turns.js";

const NEAR_END_PX = 40;
const CROWDED = 0.75; // of the context, from which its use is shown
const MARKS = { length: "hit the limit", stopped: "stopped", reconnecting: "reconnecting" };

const [scroller, list] = ["transcript", "turns"].map(byId);
let following = true;
let lastTop = 0;

/** It follows a reply, whatever changes its size or the reply's, until the reader scrolls back. */
export function startTranscript() {
  scroller.addEventListener("scroll", () => {
    const { scrollHeight, scrollTop, clientHeight } = scroller;
    const atEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PX;
    following = atEnd || (following && scrollTop >= lastTop);
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => following && follow());
  for (const each of [scroller, list]) observer.observe(each);
}

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function stopFollowing() {
  following = false;
}

/** `edited` is the id of the turn whose question is in the composer. */
export function drawTranscript(chat, { edited, isReachable }) {
  const { id, path, skipped, isBusy } = chat;
  if (list.dataset.id !== id) list.replaceChildren();
  list.dataset.id = id;
  byId("chat-hint").hidden = path.length > 0;
  setChildren(list, "turn", Array.from(path.entries()), (article, [index, turn], part) => {
    const room = modelNamed(turn.model)?.meta?.n_ctx;
    const advice = adviceOn(turn, { index, isLast: turn === path.at(-1), room, isReachable });
    article.dataset.id = turn.id;
    article.ariaBusy = turn.state === "running" ? "true" : null;
    article.classList.toggle("skipped", index < skipped);
    article.classList.toggle("edited", turn.id === edited);
    part(".cut").hidden = index !== skipped - 1;
    drawVersions(chat, turn, part);
    drawQuestion(turn, part);
    drawReply(turn, part);
    drawAdvice(advice, part);
    setText(part(".timings"), line(...figures(turn, room), ...marks(turn)));
    part("[data-action=copy]").hidden = !turn.answer;
    part("footer [data-action=retry]").hidden = !turn.answer && advice.ways.length > 0;
  });
  list.classList.toggle("running", isBusy);
  if (following) follow();
}

function drawVersions(chat, turn, part) {
  const versions = chat.versionsOf(turn);
  part(".versions").hidden = versions.length < 2;
  if (versions.length < 2) return;
  const index = versions.indexOf(turn);
  const nLater = Math.max(...versions.map((each) => (each === turn ? 0 : chat.countAfter(each))));
  const kept = nLater && `another has ${counted(nLater, "later turn")}`;
  setText(part(".versions span"), line(`Version ${index + 1} of ${versions.length}`, kept));
  setUsable(part("[data-action=older]"), index > 0);
  setUsable(part("[data-action=newer]"), index < versions.length - 1);
}

function marks(turn) {
  return [
    turn.withoutImages && "sent without the earlier images",
    MARKS[turn.state],
    isStopUndelivered(streamOf(turn)) && turn.state === "stopped" && "the server is not yet told",
  ];
}

function drawQuestion({ question, images }, part) {
  setNotice(part(".question .text"), question);
  setChildren(part(".images"), "image", images, drawImage);
}

function drawReply({ model, reasoning, answer }, part) {
  const [details, phase] = [part(".reasoning"), answer ? "answering" : "reasoning"];
  setText(part("h3"), model);
  details.hidden = !reasoning;
  if (details.dataset.phase !== phase) details.open = !answer; // and else as the reader left it
  details.dataset.phase = phase;
  setMarkdown(part(".reasoning .markdown"), reasoning);
  setMarkdown(part(".answer"), answer);
}

function drawAdvice({ text, ways }, part) {
  part(".advice").hidden = !text;
  setText(part(".advice p"), text);
  setChildren(part(".advice .row"), "way", ways, (button, [action, label]) => {
    button.dataset.action = action;
    setText(button, label);
  });
}

function figures({ timings }, room) {
  if (!timings) return [];
  const { generated, rate, first, prompt, cached } = timings;
  const used = prompt + generated;
  return [
    counted(generated, "token"),
    rate && `${short(rate)} tokens/s`,
    first && `first in ${duration(first)}`,
    `prompt ${whole(prompt)} (${whole(cached)} cached)`,
    used >= CROWDED * room && `context ${percent(Math.min(used, room), room)} full`,
  ];
}

// The open conversation on the page.

import { byId, setChildren, setNotice, setText } from "../dom.js";
import { counted, duration, line, percent, short, whole } from "../format.js";
import { adviceOn } from "./advice.js";
import { drawImage } from "./images.js";
import { setMarkdown } from "./markdown.js";

const NEAR_END_PX = 40;
const CROWDED = 0.75; // of the context, from which its use is shown
const ENDINGS = { length: "hit the limit", stopped: "stopped", "": "interrupted" };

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

/** `contextOf` gives a model's context by its name. */
export function drawTranscript({ id, turns, skipped, running, draft }, contextOf) {
  if (list.dataset.id !== id) list.replaceChildren();
  list.dataset.id = id;
  byId("chat-hint").hidden = turns.length > 0;
  setChildren(list, "turn", Array.from(turns.entries()), (article, [index, turn], part) => {
    const [isLast, room] = [index === turns.length - 1, contextOf(turn.model)];
    const busy = isLast && Boolean(running);
    article.dataset.index = index;
    article.ariaBusy = busy ? "true" : null;
    article.classList.toggle("skipped", index < skipped);
    article.classList.toggle("edited", index === draft.edit?.index);
    part(".cut").hidden = !skipped || index !== skipped;
    drawQuestion(turn, part);
    drawReply(turn, part);
    setText(part(".timings"), line(...figures(turn, room), !busy && ENDINGS[turn.ending]));
    const advice = adviceOn(turn, { hasEarlier: index > skipped, room });
    drawAdvice(isLast && !busy ? advice : { text: "", ways: [] }, part);
    part("[data-action=copy]").hidden = !turn.answer;
    part("footer [data-action=retry]").hidden = !turn.answer && !part(".advice").hidden;
  });
  list.classList.toggle("running", Boolean(running));
  if (following) follow();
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

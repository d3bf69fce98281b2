// The chat: its form, its history, and the one request that may be running.

import { Refusal, stream } from "./api.js";
import { byId, setChoices, setText } from "./dom.js";
import { Turn } from "./turn.js";

const [form, field, button, select] = ["composer", "message", "send", "chat-model"].map(byId);
const hint = byId("chat-hint");
const invitation = hint.textContent;
let messages = [];
let running = null; // the request's AbortController

export function startChat() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && field.value.trim()) send(field.value);
  });
  // A field that is folded away could not show what is wrong with it.
  form.addEventListener("invalid", () => (byId("options").open = true), { capture: true });
  button.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    messages = [];
    byId("transcript").replaceChildren();
    field.focus();
  });
}

export function offerModels(models) {
  const names = models.filter(({ purpose }) => purpose === "completion").map(({ name }) => name);
  setChoices(select, names.map((name) => [name, name]));
  select.hidden = names.length < 2;
  field.disabled = button.disabled = !names.length && !running;
  setText(hint, names.length ? invitation : "No model here can chat.");
}

async function send(question) {
  const history = messages; // which "New chat" replaces
  const asked = { role: "user", content: question };
  const turn = new Turn(question, select.value);
  let outcome = {};
  field.value = "";
  setRunning(new AbortController(), "Waiting for the reply.");
  try {
    const body = requestBody([...history, asked]);
    for await (const chunks of stream("v1/chat/completions", body, running.signal)) {
      turn.add(chunks);
    }
  } catch (error) {
    const problem = error instanceof Refusal ? error.message : "The connection was lost.";
    outcome = running.signal.aborted ? { stopped: true } : { problem };
  }
  turn.end(outcome);
  // Templates want turns to alternate, so a question that got no answer is left out.
  if (turn.answer) {
    const reasoning = turn.reasoning && { reasoning_content: turn.reasoning };
    history.push(asked, { role: "assistant", content: turn.answer, ...reasoning });
  } else if (outcome.problem) {
    field.value ||= question;
  }
  setRunning(null, outcome.problem ?? (outcome.stopped ? "Stopped." : turn.answer));
}

function requestBody(conversation) {
  const system = byId("system").value;
  const number = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);
  return {
    model: select.value,
    messages: system.trim() ? [{ role: "system", content: system }, ...conversation] : conversation,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    timings_per_token: true, // so that a stopped reply has them too
  };
}

/** A screen reader hears the reply once it is whole, not token by token. */
function setRunning(controller, announcement) {
  running = controller;
  button.classList.toggle("stop", Boolean(running));
  setText(button, running ? "Stop" : "Send");
  setText(byId("spoken"), announcement);
}

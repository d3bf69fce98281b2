// Asking for the reply to a conversation's last turn.

import { Refusal, stream } from "../api.js";
import { isLocked, unlock } from "../key.js";
import { imageUrl } from "./images.js";
import { options } from "./options.js";

const SAVE_EVERY_MS = 1000;
const LEFT = "left";

/**
 * Fills in the turn, and calls `onNews` as it grows. It never rejects: the turn's `ending` is
 * "stop", "length" or "stopped"; "failed", with a `problem`; or empty if the page was left.
 */
export async function fetchReply(conversation, onNews) {
  const turn = conversation.turns.at(-1);
  const running = (conversation.running = new AbortController());
  const { signal } = running;
  const leave = () => {
    conversation.save();
    running.abort(LEFT); // or the browser would end it as if the server had gone
  };
  addEventListener("pagehide", leave);
  let savedAt = -Infinity;
  const note = () => {
    if (performance.now() - savedAt > SAVE_EVERY_MS) {
      conversation.save();
      savedAt = performance.now();
    }
    onNews();
  };
  note();
  try {
    for await (const [chunks, seconds] of piecesOf(conversation, signal)) {
      add(turn, chunks, seconds);
      note();
    }
  } catch (error) {
    if (!signal.aborted) Object.assign(turn, { ending: "failed", problem: problemOf(error, turn) });
    else if (signal.reason !== LEFT) turn.ending = "stopped";
  }
  removeEventListener("pagehide", leave);
  conversation.running = null;
}

/** Each with the time since the request. If its key is refused, it is sent again with the next. */
async function* piecesOf(conversation, signal) {
  while (await unlock()) {
    const [body, started] = [await bodyOf(conversation, options()), performance.now()];
    try {
      for await (const chunks of stream("v1/chat/completions", body, signal)) {
        yield [chunks, (performance.now() - started) / 1000];
      }
      return;
    } catch (error) {
      if (error.status !== 401 || !isLocked() || conversation.turns.at(-1).timings) throw error;
    }
  }
  throw new Refusal(401);
}

function add(turn, chunks, seconds) {
  for (const { model, choices, timings } of chunks) {
    const [{ delta = {}, finish_reason } = {}] = choices;
    turn.model = model;
    turn.reasoning += delta.reasoning_content ?? "";
    turn.answer += delta.content ?? "";
    turn.ending = finish_reason ?? turn.ending;
    if (!timings) continue;
    const { predicted_n, predicted_per_second, prompt_n, cache_n } = timings;
    turn.timings = {
      generated: predicted_n,
      rate: predicted_per_second,
      prompt: prompt_n + cache_n,
      cached: cache_n,
      first: turn.timings?.first ?? (turn.reasoning || turn.answer ? seconds : null),
    };
  }
}

function problemOf(error, turn) {
  if (!(error instanceof Refusal)) return { kind: turn.timings ? "cut" : "offline" };
  const { status, message, retryAfter } = error;
  if (error.error?.type === "exceed_context_size_error") {
    return { kind: "overflow", needed: error.error.n_prompt_tokens, room: error.error.n_ctx };
  }
  const kinds = { 401: "key", 429: "busy", 502: "offline", 503: "busy", 504: "offline" };
  return { kind: kinds[status] ?? "refused", message, retryAfter };
}

async function bodyOf({ turns, skipped }, { model, system, temperature, maxTokens }) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  // A question with no reply is sent too. The server joins such turns where a template needs that.
  for (const { question, images, answer, reasoning } of turns.slice(skipped)) {
    messages.push({ role: "user", content: await contentOf(question, images) });
    const thought = reasoning && { reasoning_content: reasoning };
    if (answer) messages.push({ role: "assistant", content: answer, ...thought });
  }
  return {
    model,
    messages,
    temperature: temperature ? Number(temperature) : undefined,
    max_tokens: maxTokens ? Number(maxTokens) : undefined,
    timings_per_token: true, // so that a stopped reply has them too
  };
}

async function contentOf(text, images) {
  const urls = (await Promise.all(images.map(imageUrl))).filter(Boolean);
  if (!urls.length) return text;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

// Reading one reply's stream into its turn. When the connection breaks, the reader asks the server
// for the rest, from the turn's `offset`, until the server says that it has no such stream.

import { Refusal, piecesOf, requestStream } from "../api.js";
import { isLocked, keyHeaders, nameOfKey, unlock } from "../key.js";
import { bodyOf } from "./body.js";
import { keepSkipping } from "./chats.js";
import { orderStop, stopsWereSent, streamKeys } from "./stops.js";
import { hasReply, isOpen, mergeTurns, streamOf, turns } from "./turns.js";

const SAVE_EVERY_MS = 400;
const PING_SECONDS = 5; // the server sends a keep-alive after so long a silence
const SILENCE_MS = 3 * PING_SECONDS * 1000; // after which a connection counts as dead
const UPLOAD_MS = 120_000; // the same, for a request that may still be sending its images
const RETRY_MS = [500, 1000, 2000, 4000];
const STOPPED = 499; // the code of the event that ends a stream which a client deleted
const UNREACHED = [502, 504]; // a proxy's statuses for a server that it cannot reach

export class Reader {
  isCancelled = false;
  #turn; // as far as this reader has read it; another tab may be ahead
  #onNews;
  #connection = null; // its AbortController
  #deadline = Infinity; // for the connection's next bytes, in Unix milliseconds
  #savedAt = 0;
  #sentAt = null; // of the request, while its own connection lasts

  constructor(turn, onNews) {
    this.#turn = turn;
    this.#onNews = onNews;
    this.stream = streamOf(turn);
  }

  /** Send the turn's request, and read its reply to the end. */
  async send() {
    try {
      await this.#read(await this.#post());
    } catch (error) {
      const isAnswer = error instanceof Refusal && !UNREACHED.includes(error.status);
      if (isAnswer) this.#note(endingOf(error));
    }
    this.#sentAt = null;
    await this.#retry();
  }

  /** Read on from where another page left the reply. */
  async resume() {
    this.#save();
    await this.#reconnect();
    await this.#retry();
  }

  /** Tell the other tabs that this reader lives, and drop a connection that has gone silent. */
  tick() {
    if (!this.#isActive) return;
    this.#save();
    if (Date.now() > this.#deadline) this.#connection.abort();
  }

  cancel() {
    this.isCancelled = true;
    this.#connection?.abort();
  }

  /** Leave the rest to the next page that can read it. */
  leave() {
    if (this.#isActive) turns.put({ ...turns.get(this.#turn.id), readAt: 0 });
    this.cancel();
  }

  get #isActive() {
    return !this.isCancelled && isOpen(this.#turn) && Boolean(turns.get(this.#turn.id));
  }

  /** If its key is refused, the request is sent again with the next. */
  async #post() {
    await stopsWereSent();
    while (await unlock()) {
      const { body, withoutImages } = await bodyOf(this.#turn);
      const options = {
        body: { ...body, stream: true, sse_ping_interval: PING_SECONDS },
        headers: { "X-Conversation-Id": this.stream },
      };
      this.#note({ model: body.model, withoutImages, keyName: nameOfKey() });
      streamKeys.set(this.stream, keyHeaders());
      this.#sentAt = performance.now();
      try {
        return await this.#connect("v1/chat/completions", options, UPLOAD_MS);
      } catch (error) {
        if (error.status !== 401 || !isLocked()) throw error;
      }
    }
    throw new Refusal(401);
  }

  async #retry() {
    for (let n = 0; this.#isActive; n++) {
      const { offset } = this.#turn;
      if (offset) this.#note({ state: "reconnecting" });
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS[n] ?? RETRY_MS.at(-1)));
      await this.#reconnect();
      if (!this.#turn.offset) this.#giveUp(); // the server has never answered
      if (this.#turn.offset > offset) n = -1;
    }
  }

  async #reconnect() {
    const { offset } = this.#turn;
    const path = `v1/stream?conv_id=${encodeURIComponent(this.stream)}&from=${offset}`;
    try {
      await this.#read(await this.#connect(path, {}, SILENCE_MS));
      if (this.#turn.offset === offset) this.#giveUp(); // the stream ends with no last event
    } catch (error) {
      // A proxy whose server is away may answer 404 too, but with no `error`.
      if (error.error && error.status === 400) this.#giveUp();
      if (error.error && error.status === 404) this.#noteNotFound();
      if (error.status !== 401) return;
      streamKeys.delete(this.stream);
      this.#note({ state: "reconnecting" });
      this.leave();
    }
  }

  #connect(path, options, patience) {
    if (!this.#isActive) throw new Error("the reader has ended");
    this.#connection = new AbortController();
    this.#deadline = Date.now() + patience;
    const { signal } = this.#connection;
    return requestStream(path, { ...options, signal, key: streamKeys.get(this.stream) });
  }

  async #read(response) {
    this.#deadline = Date.now() + SILENCE_MS;
    this.#note({ state: "running" });
    for await (const { events, nBytes } of piecesOf(response)) {
      const before = this.#turn;
      const seconds = this.#sentAt && (performance.now() - this.#sentAt) / 1000;
      const after = events.reduce((turn, event) => withEvent(turn, event, seconds), before);
      this.#deadline = Date.now() + SILENCE_MS;
      // Turns are skipped for good only once a request without them has been taken.
      if (this.#isActive && after.skipped && after.timings && !before.timings) keepSkipping(after);
      this.#note({ ...after, offset: before.offset + nBytes });
    }
  }

  /** The server hides a stream from other keys. Such a reply is left to the key that began it. */
  #noteNotFound() {
    const { keyName } = this.#turn;
    const isOwn = !keyName || streamKeys.has(this.stream) || keyName === nameOfKey();
    if (isOwn) this.#giveUp();
    else if (nameOfKey() !== null) this.#note({ state: "failed", problem: { kind: "otherKey" } });
  }

  /** Fail the turn, and stop whatever the server may still generate for it. */
  #giveUp() {
    if (!this.#isActive) return;
    this.#note({ state: "failed", problem: { kind: this.#turn.offset ? "cut" : "offline" } });
    orderStop(this.stream);
  }

  #note(fields) {
    if (!this.#isActive) return;
    const { state } = this.#turn;
    this.#turn = { ...this.#turn, ...fields };
    const isDue = this.#turn.state !== state || Date.now() - this.#savedAt > SAVE_EVERY_MS;
    if (isDue) this.#save();
    else turns.hold(this.#merged());
    this.#onNews();
  }

  #save() {
    this.#savedAt = Date.now();
    turns.put(this.#merged());
  }

  #merged() {
    return mergeTurns(turns.get(this.#turn.id), { ...this.#turn, readAt: Date.now() });
  }
}

/** Return a turn with one more event. `seconds` is the time since its request, if that is known. */
function withEvent(turn, { error, model, choices, timings }, seconds) {
  if (error) return { ...turn, ...endingOf(new Refusal(error.code, error)) };
  const [{ delta = {}, finish_reason } = {}] = choices;
  const next = {
    ...turn,
    model,
    reasoning: turn.reasoning + (delta.reasoning_content ?? ""),
    answer: turn.answer + (delta.content ?? ""),
  };
  if (finish_reason) next.state = finish_reason === "length" ? "length" : "finished";
  if (timings) {
    next.timings = {
      generated: timings.predicted_n,
      rate: timings.predicted_per_second,
      prompt: timings.prompt_n + timings.cache_n,
      cached: timings.cache_n,
      first: turn.timings?.first ?? (hasReply(next) ? seconds : null),
    };
  }
  return next;
}

function endingOf(refusal) {
  if (refusal.status === STOPPED) return { state: "stopped" };
  return { state: "failed", problem: problemOf(refusal) };
}

function problemOf({ status, error, message, retryAfter }) {
  if (error?.type === "exceed_context_size_error") {
    return { kind: "overflow", needed: error.n_prompt_tokens, room: error.n_ctx };
  }
  if (status === 400 && message.includes("input is not supported")) return { kind: "images" };
  const kinds = { 401: "key", 429: "busy", 503: "busy" };
  return { kind: kinds[status] ?? "refused", message, retryAfter };
}

// One turn of the chat on the page: the question, and the reply as it grows.

import { byId, fromTemplate, setNotice, setText } from "./dom.js";
import { counted, duration, line, short, whole } from "./format.js";

const NEAR_END_PX = 40;
const transcript = byId("transcript");

export class Turn {
  answer = "";
  reasoning = "";
  #element = fromTemplate("turn");
  #started = performance.now();
  #firstTokenSeconds = null;
  #timings = null;
  #ending = "";

  constructor(question, model) {
    setText(this.#part(".question .text"), question);
    setText(this.#part("h3"), model);
    this.#element.setAttribute("aria-busy", "true");
    transcript.append(this.#element);
    transcript.scrollTop = transcript.scrollHeight;
  }

  /** Takes chunks of a streamed chat completion. */
  add(chunks) {
    const choices = chunks.flatMap((chunk) => chunk.choices);
    const joined = (field) => choices.map(({ delta }) => delta[field] ?? "").join("");
    const [reasoning, answer] = [joined("reasoning_content"), joined("content")];
    this.reasoning += reasoning;
    this.answer += answer;
    this.#timings = chunks.findLast((chunk) => chunk.timings)?.timings ?? this.#timings;
    if (reasoning || answer) this.#firstTokenSeconds ??= (performance.now() - this.#started) / 1000;
    if (choices.some((choice) => choice.finish_reason === "length")) this.#ending = "hit the limit";
    this.#draw(() => {
      this.#part(".reasoning").hidden = !this.reasoning;
      if (reasoning) this.#part(".reasoning p").append(reasoning);
      if (answer) this.#part(".answer").append(answer);
    });
  }

  end({ stopped = false, problem = "" }) {
    if (stopped) this.#ending = "stopped";
    this.#draw(() => {
      this.#element.removeAttribute("aria-busy");
      this.#element.normalize();
      setNotice(this.#part(".problem"), problem);
    });
  }

  /** The transcript follows the reply, unless the reader has scrolled back. */
  #draw(change) {
    const { scrollHeight, scrollTop, clientHeight } = transcript;
    change();
    setText(this.#part(".timings"), line(...this.#figures(), this.#ending));
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) {
      transcript.scrollTop = transcript.scrollHeight;
    }
  }

  #figures() {
    if (!this.#timings) return [];
    const { predicted_n, predicted_per_second, prompt_n, cache_n } = this.#timings;
    return [
      counted(predicted_n, "token"),
      predicted_per_second && `${short(predicted_per_second)} tokens/s`,
      this.#firstTokenSeconds && `first in ${duration(this.#firstTokenSeconds)}`,
      `prompt ${whole(prompt_n + cache_n)}${cache_n ? ` (${whole(cache_n)} cached)` : ""}`,
    ];
  }

  #part(selector) {
    return this.#element.querySelector(selector);
  }
}

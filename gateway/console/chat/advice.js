// What to tell the user of a turn that went wrong: what happened, and the ways out.

import { sentence, whole } from "../format.js";

const RETRY = ["retry", "Try again"];
const EDIT = ["edit", "Edit the message"];
const SHORTEN = ["shorten", "Leave out the oldest turns"];
const ANEW = ["anew", "Ask in a new chat"];

const ADVICE = {
  offline: () => [
    "The server does not answer. Check that it is running, and try again. Your message is kept.",
    RETRY,
  ],
  cut: () => ["The connection was lost during the reply. Check that the server is running.", RETRY],
  key: () => ["The server needs a valid key. Your message is kept.", ["retry", "Enter a key"]],
  busy: ({ message, retryAfter }) => [
    `${sentence(message)} Try again in ${retryAfter > 1 ? `${whole(retryAfter)} s` : "a moment"}.`,
    RETRY,
  ],
  refused: ({ message }) => [`The server could not answer: ${message}`, RETRY, EDIT],
  overflow: ({ needed, room }, hasEarlier) => {
    const size = `${needed ? `${whole(needed)} tokens, ` : ""}more than the ${whole(room)}`;
    return hasEarlier
      ? [`The context is full: this chat has ${size} that the model holds.`, SHORTEN, ANEW]
      : [
          `The context is too small: this message has ${size} that the model holds.` +
            " Shorten it or the system prompt, or choose a model with a larger context.",
          EDIT,
          RETRY,
        ];
  },
  full: ({ room }, hasEarlier) => {
    const cause = `The context is full: the reply ended at the model's ${whole(room)} tokens.`;
    return hasEarlier
      ? [cause, SHORTEN, ANEW]
      : [`${cause} Ask for less at a time, or choose a model with a larger context.`, EDIT];
  },
};

/** The `text`, and `ways` as [action, label]. `room` is the model's context, if that is known. */
export function adviceOn({ problem, ending, timings }, { hasEarlier, room }) {
  const filled = ending === "length" && timings && timings.prompt + timings.generated >= room;
  const found = problem ?? (filled ? { kind: "full", room } : null);
  const [text = "", ...ways] = ADVICE[found?.kind]?.(found, hasEarlier) ?? [];
  return { text, ways };
}

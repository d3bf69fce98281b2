// What to tell the user of a turn that went wrong: what happened, and the ways out.

import { sentence, whole } from "../format.js";
import { hasReply, isLeftOut } from "./turns.js";

const RETRY = ["retry", "Try again"];
const EDIT = ["edit", "Edit the message"];
const SHORTEN = ["shorten", "Leave out the oldest turns"];
const ANEW = ["anew", "Ask in a new chat"];

// By a problem's kind: its `cause`, which stays true, and the `help` and `ways` for a last turn.
const ADVICE = {
  offline: (_, { isReachable }) => ({
    cause: "The server did not answer this message.",
    help: isReachable ? "It answers again now." : "Check that it is running, and try again.",
    ways: [RETRY],
  }),
  cut: (_, { turn }) => ({
    cause: hasReply(turn)
      ? "This reply is incomplete: the connection was lost before its end."
      : "The connection was lost before the reply began.",
    ways: [RETRY],
  }),
  reconnecting: () => ({
    cause: "The connection was lost. The reply goes on here once the server can be reached.",
    help: "To send another message before that, choose Stop.",
  }),
  otherKey: (_, { turn }) => ({
    cause: `This reply is incomplete: only the key that began it, “${turn.keyName}”, can read on.`,
    help: "Open the chat with that key, or try again.",
    ways: [RETRY],
  }),
  key: (_, { isReachable }) => ({
    cause: "The server refused this message, because it needs a valid key.",
    ways: [isReachable ? RETRY : ["retry", "Enter a key"]],
  }),
  busy: ({ message, retryAfter }) => ({
    cause: sentence(message),
    help: `Try again in ${retryAfter > 1 ? `${whole(retryAfter)} s` : "a moment"}.`,
    ways: [RETRY],
  }),
  refused: ({ message }) => ({
    cause: sentence(`The server could not answer: ${message}`),
    ways: [RETRY, EDIT],
  }),
  images: (_, { turn }) => ({
    cause: `${turn.model || "This model"} reads no images.`,
    help: turn.images.length
      ? "Remove them, or choose another model."
      : "Try again without the earlier ones, or choose another model.",
    ways: turn.images.length ? [EDIT, RETRY] : [RETRY],
  }),
  overflow: ({ needed, room }, { hasEarlier }) => {
    const size = `${needed ? `${whole(needed)} tokens, ` : ""}more than the ${whole(room)}`;
    if (hasEarlier) {
      const cause = `The context is full: this chat has ${size} that the model holds.`;
      return { cause, ways: [SHORTEN, ANEW, EDIT] };
    }
    return {
      cause: `The context is too small: this message alone has ${size} that the model holds.`,
      help: "Shorten it or the system prompt, or choose a model with a larger context.",
      ways: [EDIT, RETRY],
    };
  },
  full: ({ room }, { hasEarlier }) => ({
    cause: `The context is full: the reply ended at the model's ${whole(room)} tokens.`,
    help: !hasEarlier && "Ask for less at a time, or choose a model with a larger context.",
    ways: hasEarlier ? [SHORTEN, ANEW] : [EDIT],
  }),
};

/**
 * Return the `text`, and `ways` as [action, label]. Only a last turn has ways out.
 * `index` is the turn's place in its chat, and `room` is the model's context, if that is known.
 */
export function adviceOn(turn, { index, isLast, room, isReachable }) {
  const problem = problemOf(turn, room);
  const facts = { turn, isReachable, hasEarlier: index > turn.skipped };
  const { cause = "", help, ways = [] } = ADVICE[problem?.kind]?.(problem, facts) ?? {};
  const more = isLast ? help : isLeftOut(turn) && "Later messages are sent without it.";
  return { text: more ? `${cause} ${more}` : cause, ways: isLast ? ways : [] };
}

function problemOf({ problem, state, timings }, room) {
  if (state === "reconnecting") return { kind: state };
  const isFull = state === "length" && timings && timings.prompt + timings.generated >= room;
  return problem ?? (isFull ? { kind: "full", room } : null);
}

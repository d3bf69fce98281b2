// Figures, as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TENTHS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

export const whole = WHOLE.format;

export const short = (n) => (n < 100 ? TENTHS : SHORT).format(n);

export const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;

export const duration = (seconds) =>
  seconds < 1 ? `${short(seconds * 1000)} ms` : `${SHORT.format(seconds)} s`;

export const bytes = (n) =>
  n < 2 ** 30 ? `${short(n / 2 ** 20)} MiB` : `${short(n / 2 ** 30)} GiB`;

/** The parts that apply, on one line. */
export const line = (...parts) => parts.filter(Boolean).join(" · ");

export const percent = (part, total) => `${whole(total ? (100 * part) / total : 0)}%`;

/** A Unix time: the hour if it is today's, and else the day too. */
export function moment(seconds) {
  const date = new Date(seconds * 1000);
  if (date.toDateString() === new Date().toDateString()) return date.toLocaleTimeString();
  return date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/** The server's words, as a sentence. */
export const sentence = (text) =>
  text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");

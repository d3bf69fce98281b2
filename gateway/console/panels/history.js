// The last few minutes of readings, and what changed from each to the next.

import { LONGEST_MS } from "../poll.js";
import { sum } from "../snapshot.js";

export const SPAN_SECONDS = 120;
const GAP_SECONDS = (3 * LONGEST_MS) / 1000;
const LEAST_SECONDS = 0.5; // over less, a rate is noise
const COUNTERS = ["generated", "prompted", "firstTokens", "firstTokenSeconds"];

let readings = [];

export function record({ at, models }) {
  readings = readings.filter((reading) => reading.at < at && at - reading.at <= SPAN_SECONDS);
  if (at - readings.at(-1)?.at < LEAST_SECONDS) return;
  readings.push({ at, models: models.map(({ name, figures }) => ({ name, figures })) });
}

/**
 * For one model, or with no name for all: each interval's `age`, `seconds`, counts and `waiting`.
 * They come in unbroken runs. A break is where readings are missing, or the gateway restarted.
 */
export function runs(name) {
  const found = [[]];
  for (const [index, after] of readings.slice(1).entries()) {
    const before = readings[index];
    const interval = {
      age: readings.at(-1).at - after.at,
      seconds: after.at - before.at,
      waiting: total(after, name, "waiting"),
    };
    for (const c of COUNTERS) interval[c] = total(after, name, c) - total(before, name, c);
    if (interval.seconds > GAP_SECONDS || COUNTERS.some((c) => interval[c] < 0)) found.push([]);
    else found.at(-1).push(interval);
  }
  return found;
}

const total = ({ models }, name, figure) =>
  sum(models, (model) => (!name || model.name === name ? model.figures[figure] : 0));

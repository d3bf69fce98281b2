// How the server is: the badge at the top, and the notice while it cannot be read.

import { Refusal } from "./api.js";
import { byId, setBadge, setNotice } from "./dom.js";

let lastSeen = "";

export function drawHealth({ at, unready, models }) {
  lastSeen = new Date(at * 1000).toLocaleTimeString();
  const workers = models.flatMap((model) => model.workers);
  const nReady = workers.filter((worker) => worker.state === "ready").length;
  if (unready) draw("unready", unready[0].toUpperCase() + unready.slice(1));
  else if (nReady < workers.length) draw("unready", `${nReady} of ${workers.length} workers ready`);
  else draw("ready", "Ready");
}

export function drawLocked() {
  draw("locked", "Needs a key", "Enter the key to see the pool.");
}

export function drawFailure(error) {
  if (error.status === 401) return drawLocked();
  const cause =
    error instanceof Refusal
      ? `The server answered with an error: ${error.message}.`
      : "The server does not answer.";
  const shown = lastSeen && ` This is how it was at ${lastSeen}.`;
  draw("down", "Unreachable", `${cause}${shown} Trying again.`);
}

function draw(state, label, outage = "") {
  setBadge(byId("health"), state, label);
  setNotice(byId("outage"), outage);
  byId("live").classList.toggle("stale", Boolean(outage));
  document.title = state === "ready" ? "slotpool" : `${label} · slotpool`;
}

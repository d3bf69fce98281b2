// How the server is: the badge at the top, its last reload, and the notice while it cannot be read.

import { Refusal } from "./api.js";
import { byId, setBadge, setNotice } from "./dom.js";
import { counted, line, moment } from "./format.js";

const RELOADS = {
  running: (time) => `Reloading since ${time}`,
  done: (time) => `Reloaded at ${time}`,
  failed: (time) => `The reload at ${time} failed: the server's log says why`,
};
let lastSeen = 0;

export function drawHealth({ at, status, models }) {
  const { reload } = status;
  lastSeen = at;
  draw(...summary(status, models));
  setNotice(byId("reload"), reload ? RELOADS[reload.state](moment(reload.at)) : "");
  byId("reload").dataset.state = reload?.state ?? "";
}

/** The badge's state and label. The label has all the news, and the worst goes first. */
function summary({ draining, reload, router }, models) {
  const down = models.filter(({ state }) => state === "down" || state === "failed");
  const loading = models.filter(({ state }) => state === "loading");
  const downloading = models.filter(({ state }) => state === "downloading");
  const unloading = models.filter(({ state }) => state === "unloading");
  const named = (some) => (some.length > 1 ? counted(some.length, "model") : some[0].name);
  const workers = models.flatMap((model) => model.workers);
  const nReady = workers.filter((worker) => worker.state === "ready").length;
  if (draining) return ["unready", "Shutting down"];
  if (!router && down.length === models.length) return ["down", "No worker is up"];
  const news = line(
    down.length && `${named(down)} ${down.length > 1 ? "are" : "is"} down`,
    reload?.state === "running" && "Reloading",
    loading.length && `Loading ${named(loading)}`,
    downloading.length && `Downloading ${named(downloading)}`,
    unloading.length && `Unloading ${named(unloading)}`,
  );
  if (news) return [down.length ? "unready" : "loading", news];
  if (nReady < workers.length) return ["unready", `${nReady} of ${workers.length} workers ready`];
  return ["ready", "Ready"];
}

export function drawLocked() {
  draw("locked", "Needs a key", "Choose Enter key, at the top, to see the pool.");
}

export function drawFailure(error) {
  if (error.status === 401) return drawLocked();
  const cause =
    error instanceof Refusal
      ? `The server answered with an error: ${error.message}.`
      : "The server does not answer. Check that it is running.";
  const shown = lastSeen ? ` This is how it was at ${moment(lastSeen)}.` : "";
  draw("down", "Unreachable", `${cause}${shown} Trying again.`);
}

function draw(state, label, outage = "") {
  setBadge(byId("health"), state, label);
  setNotice(byId("outage"), outage);
  byId("live").classList.toggle("stale", Boolean(outage));
  document.title = state === "ready" ? "slotpool" : `${label} · slotpool`;
}

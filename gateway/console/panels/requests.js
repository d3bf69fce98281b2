// The latest requests: where each one's time went, and why its prompt was not cached.

import { readJson } from "../api.js";
import {
  byId,
  onPress,
  setBadge,
  setChildren,
  setKeyedChildren,
  setNotice,
  setShare,
  setText,
} from "../dom.js";
import { counted, duration, line, moment, sentence, whole } from "../format.js";
import { askForKey, watchKey } from "../key.js";

const LEAST_NAMED = 0.02; // of a request's time; a shorter phase is named only in its tooltip
const OUTCOME_STATES = { ok: "ready", cancelled: "idle", refused: "unready", invalid: "unready" };
const MISSES = {
  new: ({ cached_tokens }) => `The ${cached_tokens ? "rest of the " : ""}prompt was new.`,
  changed: ({ changed_at }) =>
    `The prompt differs from a cached one at token ${whole(changed_at)}.`,
  evicted: () => "More of the prompt had been cached, but that was evicted.",
  disabled: () => "The request turned the cache off.",
};
const PAUSES = {
  share: "for another client's fair share",
  kv_cache: "because the KV cache was full",
  worker_stopped: "because its worker was stopped",
};

const [list, pause] = ["request-rows", "requests-pause"].map(byId);
let isPaused = false;

export function startRequests() {
  onPress(byId("requests-key"), () =>
    askForKey({ title: "An admin key shows the requests of all", needsAdmin: true }),
  );
  onPress(pause, () => setPaused(!isPaused));
  watchKey(() => {
    list.replaceChildren();
    setPaused(false);
  });
}

function setPaused(value) {
  isPaused = value;
  setText(pause, isPaused ? "Resume" : "Pause");
  setNotice(byId("requests-paused"), isPaused ? `Paused at ${moment(Date.now() / 1000)}` : "");
}

export async function readRequests({ status, usage }) {
  const isPartial = status.keys && !status.admin;
  setNotice(byId("requests-scope"), isPartial ? `Only those of ${usage.caller}` : "");
  byId("requests-key").hidden = !isPartial;
  try {
    const { data } = await readJson("requests");
    setNotice(byId("requests-problem"), "");
    if (isPaused) return;
    byId("no-requests").hidden = data.length > 0;
    const keyOf = ({ ended_at, number }) => `${ended_at} ${number}`;
    setKeyedChildren(list, "request", data, keyOf, draw);
  } catch (error) {
    setNotice(byId("requests-problem"), `The requests could not be read: ${error.message}.`);
  }
}

function draw(row, request, part) {
  const { id, route, model, caller, outcome, status, ended_at, total_ms, phases_ms } = request;
  if (part(".route").textContent) return; // a request that has ended does not change
  const phases = Object.entries(phases_ms).filter(([, ms]) => ms > 0);
  const label = outcome === "ok" || outcome === "cancelled" ? outcome : `${outcome} ${status}`;
  setText(part(".route"), route);
  setBadge(part(".badge"), OUTCOME_STATES[outcome] ?? "failed", label);
  setText(part(".about"), line(model, caller, moment(ended_at), id));
  setText(part(".figure"), duration(total_ms / 1000));
  setChildren(part(".stack"), "segment", phases, (segment, [phase, ms]) => {
    segment.dataset.phase = phase;
    segment.title = `${phase} ${duration(ms / 1000)}`;
    setShare(segment, ms, total_ms);
  });
  const named = phases.filter(([, ms]) => ms >= LEAST_NAMED * total_ms);
  setChildren(part(".shares"), "share", named, (item, [phase, ms], cell) => {
    item.dataset.phase = phase;
    setText(cell(".label"), phase);
    setText(cell(".figure"), duration(ms / 1000));
  });
  setNotice(part(".facts"), explain(request).filter(Boolean).join(" "));
}

function explain(request) {
  const { prompt_tokens, cached_tokens, generated_tokens, cache_tier, cache_miss } = request;
  const { paused_by, lost_worker, error, param } = request;
  const cached = `${whole(cached_tokens)} cached${cache_tier ? ` (${cache_tier})` : ""}`;
  const generated = `${whole(generated_tokens)} generated`;
  return [
    prompt_tokens && `${counted(prompt_tokens, "prompt token")}, ${cached}, ${generated}.`,
    MISSES[cache_miss]?.(request),
    paused_by && `Paused ${paused_by.split(",").map((by) => PAUSES[by] ?? by).join(", and ")}.`,
    lost_worker && `It lost worker ${lost_worker}.`,
    error && sentence(`Error${param ? ` in ${param}` : ""}: ${error}`),
  ];
}

// One reading of the server. Slots come from /metrics, which the plots need anyway: one request
// covers every model, holds no prompt, and still answers under --no-slots.

import { PATIENCE_MS, readJson, request } from "./api.js";
import { Metrics } from "./metrics.js";

const SLOT_STATES = ["idle", "prefill", "generating"];

export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

export async function takeSnapshot() {
  const [[metrics, at], status, listed, statuses, usage] = await Promise.all([
    request("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) }).then(readMetrics),
    ...["status", "v1/models", "workers", "usage"].map(readJson),
  ]);
  const slots = Map.groupBy(metrics.samples("slot_state"), ({ worker }) => worker);
  const workers = statuses.map((each) => worker(each, slots.get(String(each.id)) ?? [], metrics));
  const models = listed.data.map((entry) =>
    model(entry, workers.filter((each) => each.model === entry.id), metrics),
  );
  return { at, status, models, metrics, usage };
}

async function readMetrics(response) {
  // Not performance.now(), which may stand still while the computer sleeps.
  const at = Date.now() / 1000;
  return [new Metrics(await response.text()), at];
}

function model(entry, workers, metrics) {
  const value = (name) => metrics.value(name, { model: entry.id });
  // These outlast an unloading, as the slots' counters do not. With one model they have no label.
  const total = (name) => value(`llamacpp:${name}`) + metrics.value(`llamacpp:${name}`);
  const { value: status, error } = entry.status;
  return {
    name: entry.id,
    state: status === "downloading" ? status : (entry.state ?? status),
    status,
    error,
    pinned: entry.pinned,
    purpose: entry.purpose,
    meta: entry.meta,
    // What a model reads is known only once it has been loaded.
    readsImages: !entry.meta?.n_vocab || entry.architecture.input_modalities.includes("image"),
    workers: entry.state === "unloading" ? workers.map(asDraining) : workers,
    slots: workers.flatMap((worker) => worker.slots),
    figures: {
      generated: total("tokens_predicted_total"),
      prompted: total("prompt_tokens_total"),
      cached: total("prompt_tokens_cached_total"),
      waiting: value("queue_depth") + value("model_waiting_requests"),
      firstTokens: value("time_to_first_token_seconds_count"),
      firstTokenSeconds: value("time_to_first_token_seconds_sum"),
    },
  };
}

/** A worker does not know that its model takes no new requests. */
const asDraining = (each) => (each.state === "ready" ? { ...each, state: "draining" } : each);

function worker(status, slots, metrics) {
  const value = (name) => metrics.value(name, { model: status.model, worker: status.id });
  return {
    ...status,
    kvUse: value("worker_kv_usage_ratio"),
    memoryUsed: value("worker_device_memory_used_bytes"),
    memoryLimit: value("worker_device_memory_limit_bytes"),
    slots: slots.filter(({ model }) => model === status.model).map((each) => slot(each, metrics)),
  };
}

function slot({ value: state, ...labels }, metrics) {
  return {
    id: labels.slot,
    state: SLOT_STATES[state] ?? "down",
    busy: state > 0,
    tokens: metrics.value("slot_context_tokens", labels),
    limit: metrics.value("slot_context_limit_tokens", labels),
  };
}

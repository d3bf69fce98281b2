// One reading of the server. Slots come from /metrics, which the plots need anyway: one request
// covers every model, holds no prompt, and still answers under --no-slots.

import { Refusal, request } from "./api.js";
import { emptyNode, parseMetrics } from "./metrics.js";

const PATIENCE_MS = 10_000;
const SLOT_STATES = ["idle", "prefill", "generating"];

export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

export async function takeSnapshot() {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  const [listed, workers, [metrics, at], unready] = await Promise.all([
    request("v1/models", options).then((response) => response.json()),
    request("workers", options).then((response) => response.json()),
    request("metrics", options).then(readMetrics),
    request("health", options).then(() => "", whyUnready),
  ]);
  const models = listed.data.map((entry) =>
    model(
      entry,
      workers.filter((worker) => worker.model === entry.id),
      metrics.get(entry.id) ?? emptyNode(),
    ),
  );
  return { at, unready, models };
}

async function readMetrics(response) {
  // Not performance.now(), which may stand still while the computer sleeps.
  const at = Date.now() / 1000;
  return [parseMetrics(await response.text()), at];
}

function whyUnready(error) {
  if (error instanceof Refusal && error.status === 503) return error.message;
  throw error;
}

function model(entry, statuses, { values, workers: nodes }) {
  const workers = statuses.map((status) => worker(status, nodes.get(status.id) ?? emptyNode()));
  const slots = workers.flatMap((worker) => worker.slots);
  return {
    name: entry.id,
    state: entry.state,
    purpose: entry.purpose,
    meta: entry.meta,
    workers,
    slots,
    figures: {
      generated: sum(slots, (slot) => slot.generated),
      prompted: sum(slots, (slot) => slot.prompted),
      waiting: values.queue_depth ?? 0,
      firstTokens: values.time_to_first_token_seconds_count ?? 0,
      firstTokenSeconds: values.time_to_first_token_seconds_sum ?? 0,
    },
  };
}

function worker(status, { values, slots }) {
  return {
    ...status,
    kvUse: values.worker_kv_usage_ratio ?? 0,
    memoryUsed: values.worker_device_memory_used_bytes,
    memoryLimit: values.worker_device_memory_limit_bytes,
    slots: Array.from(slots, ([id, node]) => slot(id, node.values)),
  };
}

function slot(id, values) {
  return {
    id,
    state: SLOT_STATES[values.slot_state] ?? "down",
    busy: values.slot_state > 0,
    tokens: values.slot_context_tokens,
    limit: values.slot_context_limit_tokens,
    generated: values.slot_generated_tokens_total,
    prompted: values.slot_prompt_tokens_total,
  };
}

// The key's batches, of OpenAI's API and of Anthropic's: their progress, and a button to cancel.

import { PATIENCE_MS, Refusal, readJson, request } from "../api.js";
import {
  announce,
  byId,
  onActions,
  setBadge,
  setChildren,
  setKeyedChildren,
  setNotice,
  setShare,
  setText,
  setUsable,
} from "../dom.js";
import { line, moment, sentence, whole } from "../format.js";
import { watchKey } from "../key.js";
import { sum } from "../snapshot.js";

const N_LISTED = 20; // of each API
const N_ENDED_SHOWN = 5;
const NO_STORE = 501;
const APIS = { "v1/batches": fromOpenAi, "v1/messages/batches": fromAnthropic };
const RUNNING = ["validating", "in_progress"];
const ENDING = ["finalizing", "cancelling", "canceling"];
const BADGE_STATES = { completed: "ready", ended: "ready", failed: "failed", expired: "unready" };

const list = byId("batch-rows");
const pending = new Set(); // the paths of the batches that are being cancelled
const refusals = new Map(); // by path
let batches = [];

export function startBatches(refresh) {
  onActions(list, {
    cancel: async (button) => {
      const batch = batches.find(({ path }) => path === button.closest(".batch").dataset.key);
      if (!confirm(`Cancel ${batch.id}? The results that it has are kept.`)) return;
      pending.add(batch.path);
      refusals.delete(batch.path);
      draw();
      const problem = await problemWithCancelling(batch);
      refusals.set(batch.path, problem);
      announce(problem || `The server is cancelling ${batch.id}.`);
      if (!problem) await refresh();
      pending.delete(batch.path);
      draw();
    },
  });
  watchKey(() => {
    batches = [];
    byId("batches").hidden = true;
    draw();
  });
}

export async function readBatches() {
  let problem = "";
  try {
    batches = (await Promise.all(Object.entries(APIS).map(readApi))).flat();
  } catch (error) {
    if (error.status !== NO_STORE) problem = `The batches could not be read: ${error.message}.`;
  }
  setNotice(byId("batches-problem"), problem);
  byId("batches").hidden = !batches.length && !problem;
  draw();
}

async function readApi([path, convert]) {
  const { data } = await readJson(`${path}?limit=${N_LISTED}`);
  return data.map((batch) => ({ id: batch.id, path: `${path}/${batch.id}`, ...convert(batch) }));
}

function fromOpenAi({ status, endpoint, created_at, request_counts, errors }) {
  const { total = 0, completed = 0, failed = 0 } = request_counts ?? {};
  const error = errors?.data?.[0]?.message;
  return { status, route: endpoint, created: created_at, total, done: completed, failed, error };
}

/** Its `request_counts` stay as they are until it has ended, so the server adds `progress`. */
function fromAnthropic({ processing_status, cancel_initiated_at, created_at, progress }) {
  const wasCancelled = processing_status === "ended" && cancel_initiated_at;
  return {
    status: wasCancelled ? "canceled" : processing_status,
    route: "/v1/messages",
    created: Date.parse(created_at) / 1000,
    total: sum(Object.values(progress), (n) => n),
    done: progress.succeeded,
    failed: progress.errored,
  };
}

const isActive = ({ status }) => RUNNING.includes(status) || ENDING.includes(status);

function draw() {
  const newestFirst = batches.toSorted((a, b) => b.created - a.created);
  const ended = newestFirst.filter((batch) => !isActive(batch)).slice(0, N_ENDED_SHOWN);
  const shown = newestFirst.filter((batch) => isActive(batch) || ended.includes(batch));
  setKeyedChildren(list, "batch", shown, ({ path }) => path, drawBatch);
}

function drawBatch(row, batch, part) {
  const { id, path, status, route, created, total, done, failed, error } = batch;
  const isRunning = RUNNING.includes(status);
  const state = isActive(batch) ? "loading" : (BADGE_STATES[status] ?? "idle");
  setText(part(".route"), id);
  setBadge(part(".badge"), state, status.replace("_", " "));
  setText(part(".about"), line(route, moment(created)));
  const progress = `${whole(done)} of ${whole(total)} done`;
  setText(part(".figure"), line(progress, failed && `${whole(failed)} failed`));
  const parts = Object.entries({ ready: done, failed }).filter(([, n]) => n > 0);
  setChildren(part(".stack"), "segment", parts, (segment, [tone, n]) => {
    segment.dataset.state = tone;
    setShare(segment, n, total);
  });
  part("button").ariaLabel = `Cancel ${id}`;
  part("button").hidden = !isActive(batch);
  setUsable(part("button"), isRunning && !pending.has(path));
  setNotice(part(".problem"), (isRunning && refusals.get(path)) || (error ? sentence(error) : ""));
}

/** Empty if the server took the order. */
async function problemWithCancelling({ path }) {
  try {
    await request(`${path}/cancel`, { body: {}, signal: AbortSignal.timeout(PATIENCE_MS) });
    return "";
  } catch (error) {
    const cause = error instanceof Refusal ? error.message : "the server did not answer";
    return sentence(`The batch was not cancelled: ${cause}`);
  }
}

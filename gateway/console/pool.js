// The picture of the pool: a card for each model, a row for each worker, a tile for each slot.

import { byId, setBadge, setChildren, setNotice, setText } from "./dom.js";
import { bytes, counted, line, short, whole } from "./format.js";

const MOST_TILES = 16; // a worker with more slots gets small squares

export function drawPool(models) {
  byId("no-models").hidden = models.length > 0;
  setChildren(byId("models"), "model", models, drawModel);
}

function drawModel(card, { name, state, purpose, meta, workers, slots, figures }) {
  const part = (selector) => card.querySelector(selector);
  const facts = meta
    ? [`${short(meta.n_params)} parameters`, bytes(meta.size), `context of ${whole(meta.n_ctx)}`]
    : [];
  setText(part("h3"), name);
  setBadge(part(".badge"), state);
  setText(part(".facts"), line(purpose, ...facts));
  setText(part(".load"), line(busy(slots), figures.waiting && `${whole(figures.waiting)} waiting`));
  setChildren(part(".workers"), "worker", workers, drawWorker);
}

function drawWorker(row, worker) {
  const part = (selector) => row.querySelector(selector);
  const { id, state, slots, restarts, memoryUsed, memoryLimit } = worker;
  row.dataset.state = state;
  setText(part("h4"), `Worker ${id}`);
  setBadge(part(".badge"), state);
  setText(part(".place"), line(worker.device, worker.host));
  setText(
    part(".usage"),
    line(
      slots.length && `KV cache ${whole(100 * worker.kvUse)}%`,
      memoryLimit && `${bytes(memoryUsed)} of ${bytes(memoryLimit)}`,
      restarts && counted(restarts, "restart"),
    ),
  );
  setNotice(part(".error"), worker.last_error ? `Last error: ${worker.last_error}` : "");
  const list = part(".slots");
  list.classList.toggle("dense", slots.length > MOST_TILES);
  list.setAttribute("aria-label", line(`Worker ${id}`, busy(slots)));
  setChildren(list, "slot", slots, drawSlot);
}

function drawSlot(tile, { id, state, tokens, limit }) {
  const [name, activity, fill, tip] = tile.children;
  const title = `Slot ${id}: ${state}, ${whole(tokens)} of ${whole(limit)} tokens`;
  if (tip.title === title) return;
  tip.title = title;
  tile.dataset.state = state;
  tile.style.setProperty("--fill", limit ? Math.min(tokens / limit, 1) : 0);
  setText(name, `Slot ${id}`);
  setText(activity, state);
  setText(fill, `${whole(tokens)} / ${whole(limit)}`);
}

function busy(slots) {
  const n = slots.filter((slot) => slot.busy).length;
  return slots.length ? `${whole(n)} of ${counted(slots.length, "slot")} busy` : "";
}

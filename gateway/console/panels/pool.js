// The picture of the pool: a card for each model, a row for each worker, a tile for each slot.

import {
  byId,
  setBadge,
  setChildren,
  setKeyedChildren,
  setNotice,
  setShare,
  setText,
} from "../dom.js";
import { bytes, counted, line, moment, percent, short, whole } from "../format.js";
import { drawOrders } from "./orders.js";

const MOST_TILES = 16; // a worker with more slots gets small squares

export function drawPool({ status, models }) {
  const none = status.router ? "No model is listed." : "No worker has joined yet.";
  setNotice(byId("no-models"), models.length ? "" : none);
  setKeyedChildren(byId("models"), "model", models, ({ name }) => name, (card, model, part) => {
    drawModel(model, part);
    drawOrders(card, model, status.router);
  });
}

function drawModel(model, part) {
  const { name, state, status, error, pinned, purpose, meta, workers, slots, figures } = model;
  const facts = [
    meta?.n_params && `${short(meta.n_params)} parameters`,
    meta?.size && bytes(meta.size),
    meta?.n_ctx && `context of ${whole(meta.n_ctx)}`,
  ];
  const isTriedAgain = state === "failed" && status === "loading";
  setText(part("h3"), name);
  setBadge(part(".badge"), state, isTriedAgain ? "failed, loading again" : state);
  setText(part(".facts"), line(purpose, ...facts, pinned && "pinned"));
  setNotice(part(".failure"), error ? `Its last load failed: ${error}` : "");
  setText(part(".load"), line(busy(slots), figures.waiting && `${whole(figures.waiting)} waiting`));
  setChildren(part(".workers"), "worker", workers, drawWorker);
}

function drawWorker(row, worker, part) {
  const { id, state, slots, restarts, memoryUsed, memoryLimit, last_error, last_error_at } = worker;
  row.dataset.state = state;
  setText(part("h4"), `Worker ${id}`);
  setBadge(part(".badge"), state);
  setText(part(".place"), line(worker.device, worker.host));
  setText(
    part(".usage"),
    line(
      slots.length && `KV cache ${percent(worker.kvUse, 1)}`,
      restarts && counted(restarts, "restart"),
    ),
  );
  setText(part(".memory"), memoryLimit ? `GPU ${bytes(memoryUsed)} of ${bytes(memoryLimit)}` : "");
  const when = last_error_at ? `, at ${moment(last_error_at)}` : "";
  setNotice(part(".error"), last_error ? `Last error${when}: ${last_error}` : "");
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
  setShare(tile, tokens, limit);
  setText(name, `Slot ${id}`);
  setText(activity, state);
  setText(fill, `${whole(tokens)} / ${whole(limit)}`);
}

function busy(slots) {
  const n = slots.filter((slot) => slot.busy).length;
  return slots.length ? `${whole(n)} of ${counted(slots.length, "slot")} busy` : "";
}

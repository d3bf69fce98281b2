// A router's buttons. Load and Unload are two buttons, so that no second press undoes the first.

import { PATIENCE_MS, Refusal, request } from "../api.js";
import { announce, byId, onActions, setNotice, setText, setUsable } from "../dom.js";
import { sentence } from "../format.js";
import { askForKey, keyHeaders } from "../key.js";

const LOADABLE = ["unloaded", "sleeping"];
const UNLOADABLE = ["loading", "downloading", "loaded"];
const UNREACHABLE = "The server did not answer that order. Give it again once the server is back.";

const shown = new Map(); // by name: each model's `card`, and the `model` as it was last read
const pending = new Set(); // the names of the models whose order has not yet shown in a reading
const refusals = new Map(); // by name: the `problem`, and the model's `state` at that time

export function startOrders(refresh) {
  const give = async (button) => {
    const [{ action }, name] = [button.dataset, button.closest(".model").dataset.key];
    pending.add(name);
    refusals.delete(name);
    draw(name);
    const problem = await problemWith(action, name);
    if (problem) refusals.set(name, { problem, state: shown.get(name).model.state });
    if (problem !== null) announce(problem || `The server is ${action}ing ${name}.`);
    if (problem === "") await refresh();
    pending.delete(name);
    draw(name);
  };
  onActions(byId("models"), { load: give, unload: give });
}

/** Take a new reading of a model. A refusal is shown for as long as its cause may hold. */
export function drawOrders(card, model, isRouter) {
  const refusal = refusals.get(model.name);
  if (refusal?.problem === UNREACHABLE || refusal?.state !== model.state) {
    refusals.delete(model.name);
  }
  shown.set(model.name, { card, model });
  card.querySelector(".orders").hidden = !isRouter || model.status === "incomplete";
  draw(model.name);
}

function draw(name) {
  const { card, model } = shown.get(name);
  const { state, status, pinned } = model;
  const [load, unload] = card.querySelector(".orders").children;
  const drawButton = (button, label, applies) => {
    setText(button, label);
    button.ariaLabel = `${label} ${name}`;
    setUsable(button, applies && !pending.has(name));
  };
  const canLoad = LOADABLE.includes(status) || state === "unloading";
  const canUnload = UNLOADABLE.includes(status) && state !== "unloading";
  drawButton(load, status === "sleeping" ? "Wake" : "Load", canLoad);
  drawButton(unload, ["loading", "downloading"].includes(status) ? "Cancel" : "Unload", canUnload);
  load.hidden = pinned && !canLoad;
  unload.hidden = pinned;
  setNotice(card.querySelector(".refusal"), refusals.get(name)?.problem ?? "");
}

/** Empty if the server took the order, and null if the user gave it up. */
async function problemWith(action, model) {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    await request(`models/${action}`, { body: { model }, order: true, signal });
    return "";
  } catch (error) {
    if (!(error instanceof Refusal)) return UNREACHABLE;
    // With no `error`, the answer is a proxy's.
    if (!error.error && error.status >= 500) return UNREACHABLE;
    if (!error.error) return sentence(`The order was refused: ${error.message}`);
    if (!error.message.includes("admin key")) return sentence(error.message);
    const problem = Object.keys(keyHeaders()).length ? "The key in use is not an admin's." : "";
    const question = { title: "This needs an admin key", problem, needsAdmin: true };
    return (await askForKey(question)) ? problemWith(action, model) : null;
  }
}

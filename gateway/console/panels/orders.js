// A router's buttons, which load and unload a model.

import { Refusal, request } from "../api.js";
import { announce, byId, onActions, setNotice, setText, setUsable } from "../dom.js";
import { sentence } from "../format.js";
import { askForKey, keyHeaders } from "../key.js";

const ORDERS = {
  unloaded: ["load", "Load"],
  sleeping: ["load", "Wake"],
  loading: ["unload", "Cancel"],
  downloading: ["unload", "Cancel"],
  loaded: ["unload", "Unload"],
};
const refusals = new Map(); // by model: the `problem`, and the `status` that it had then

export function startOrders(refresh) {
  const give = async (button) => {
    const { action, model, status } = button.dataset;
    setUsable(button, false);
    const problem = await problemWith(action, model);
    refusals.set(model, { status, problem });
    announce(problem);
    refresh();
  };
  onActions(byId("models"), { load: give, unload: give });
}

/** A refusal is shown until the status changes. */
export function drawOrder(card, { name, status, pinned }, isRouter) {
  const [button, [action, label] = []] = [card.querySelector(".order"), ORDERS[status]];
  if (refusals.get(name)?.status !== status) refusals.delete(name);
  button.hidden = !isRouter || !action || (pinned && action === "unload");
  Object.assign(button.dataset, { action, model: name, status });
  button.ariaLabel = `${label} ${name}`;
  setText(button, label ?? "");
  setUsable(button, true);
  setNotice(card.querySelector(".refusal"), refusals.get(name)?.problem ?? "");
}

/** Empty if the order was taken, or if the user gave it up. */
async function problemWith(action, model) {
  try {
    await request(`models/${action}`, { body: { model }, order: true });
    return "";
  } catch (error) {
    if (!(error instanceof Refusal)) return "The server does not answer. Try again once it is back.";
    if (!error.message.includes("admin key")) return sentence(error.message);
    const problem = Object.keys(keyHeaders()).length ? "The key in use is not an admin's." : "";
    const entered = await askForKey({ title: "This needs an admin key", problem });
    return entered ? problemWith(action, model) : "";
  }
}

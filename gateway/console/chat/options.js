// The chosen model, the system prompt and the sampling options. They hold for all conversations.

import { byId, onPress, setChoices } from "../dom.js";
import { readRecord, writeRecord } from "../storage.js";

const FIELDS = {
  system: byId("system"),
  temperature: byId("temperature"),
  maxTokens: byId("max-tokens"),
};
const [select, panel, toggle] = ["chat-model", "options", "options-toggle"].map(byId);
let chosen = ""; // it is taken up again if it leaves the list and comes back

export function startOptions() {
  const saved = readRecord("options", "chat") ?? {};
  chosen = saved.model ?? "";
  for (const [name, field] of Object.entries(FIELDS)) field.value = saved[name] ?? "";
  panel.addEventListener("input", save);
  select.addEventListener("change", () => chooseModel(select.value));
  onPress(toggle, () => show(panel.hidden));
  drawToggle();
}

export const options = () => ({ ...texts(), model: select.value || chosen });

/** If not, the field at fault says why. */
export function optionsAreValid() {
  const faulty = Object.values(FIELDS).find((field) => !field.checkValidity());
  if (faulty) show(true);
  return !faulty || faulty.reportValidity();
}

/** Until the user chooses, a model that is loaded goes before one that would have to be. */
export function offerChoice(models) {
  const [names, before] = [models.map(({ name }) => name), select.value];
  const loaded = models.find(({ state }) => state === "ready")?.name;
  setChoices(select, names.map((name) => [name, name]));
  const wanted = [chosen, before, loaded].find((name) => names.includes(name));
  if (wanted && wanted !== select.value) select.value = wanted;
  select.hidden = names.length < 2;
}

export function chooseModel(name) {
  chosen = name;
  save();
}

const texts = () =>
  Object.fromEntries(Object.entries(FIELDS).map(([name, field]) => [name, field.value]));

function save() {
  writeRecord("options", "chat", { ...texts(), model: chosen });
  drawToggle();
}

function show(shown) {
  panel.hidden = !shown;
  toggle.ariaExpanded = String(shown);
}

function drawToggle() {
  toggle.classList.toggle("marked", Object.values(texts()).some(Boolean));
}

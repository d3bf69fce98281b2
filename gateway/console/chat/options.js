// The system prompt and the sampling options, which all chats and tabs share, and this tab's model.

import { byId, onPress, setChoices } from "../dom.js";
import { Records, stored } from "../storage.js";

const ID = "chat";
const FIELDS = {
  system: byId("system"),
  temperature: byId("temperature"),
  maxTokens: byId("max-tokens"),
};
const [select, panel, toggle] = ["chat-model", "options", "options-toggle"].map(byId);
const saved = new Records("options", { version: 1 });
// It is taken up again if it leaves the list and comes back.
const chosen = stored("sessionStorage", `model ${location.pathname}`);
let models = new Map(); // that can chat, by name

export function startOptions() {
  chosen.value ||= saved.get(ID)?.model ?? "";
  for (const [name, field] of Object.entries(FIELDS)) {
    field.addEventListener("input", () => {
      saved.update(ID, { [name]: field.value });
      drawToggle();
    });
  }
  select.addEventListener("change", () => chooseModel(select.value));
  onPress(toggle, () => show(panel.hidden));
  saved.watch(drawFields);
  drawFields();
}

export const options = () => ({ ...texts(), model: select.value || chosen.value });

/** As the server last listed it, if it did. */
export const modelNamed = (name) => models.get(name);

/** If not, the field at fault says why. */
export function optionsAreValid() {
  const faulty = Object.values(FIELDS).find((field) => !field.checkValidity());
  if (faulty) show(true);
  return !faulty || faulty.reportValidity();
}

/** Until the user chooses, a model that is loaded goes before one that would have to be. */
export function offerChoice(able) {
  const [names, before] = [able.map(({ name }) => name), select.value];
  const loaded = able.find(({ state }) => state === "ready")?.name;
  models = new Map(able.map((model) => [model.name, model]));
  setChoices(select, names.map((name) => [name, name]));
  const wanted = [chosen.value, before, loaded].find((name) => names.includes(name));
  if (wanted && wanted !== select.value) select.value = wanted;
  select.hidden = names.length < 2;
}

/** Make it this tab's model, and the one with which a new tab begins. */
export function chooseModel(model) {
  chosen.value = model;
  if (saved.get(ID)?.model !== model) saved.update(ID, { model });
}

const texts = () =>
  Object.fromEntries(Object.entries(FIELDS).map(([name, field]) => [name, field.value]));

function show(shown) {
  panel.hidden = !shown;
  toggle.ariaExpanded = String(shown);
}

function drawFields() {
  for (const [name, field] of Object.entries(FIELDS)) {
    const value = saved.get(ID)?.[name] ?? "";
    if (field.value !== value) field.value = value;
  }
  drawToggle();
}

function drawToggle() {
  toggle.classList.toggle("marked", Object.values(texts()).some(Boolean));
}

// The API key: asked for when the server refuses a request, and kept for as long as the tab.

import { byId, setNotice, setText } from "./dom.js";
import { stored } from "./storage.js";

const HEADER = "x-api-key"; // which leaves Authorization to a proxy's own login
const [dialog, field, button] = ["key-dialog", "key", "key-button"].map(byId);
const key = stored("sessionStorage", `key ${location.pathname}`);
let wanted = false;

export const keyIsWanted = () => wanted;

export function keyHeaders() {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const bytes = new TextEncoder().encode(key.value);
  return key.value ? { [HEADER]: String.fromCharCode(...bytes) } : {};
}

/** Given the headers that were refused. A late refusal of an earlier key is ignored. */
export function askForKey(refused) {
  if (wanted || refused[HEADER] !== keyHeaders()[HEADER]) return;
  setNotice(byId("key-refused"), key.value && "The server did not accept that key.");
  setKey("");
  dialog.showModal();
}

export function startKey(onEntered) {
  drawButton();
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!field.value.trim()) return;
    setKey(field.value.trim());
    field.value = "";
    dialog.close();
    onEntered();
  });
  button.addEventListener("click", () => {
    if (wanted) return dialog.showModal();
    key.value = "";
    location.reload(); // what the key has shown goes with it
  });
}

function setKey(value) {
  key.value = value;
  wanted = !value;
  drawButton();
}

function drawButton() {
  button.hidden = !wanted && !key.value;
  setText(button, wanted ? "Enter key" : "Forget key");
}

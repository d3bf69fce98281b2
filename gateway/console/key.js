// The API key: asked for when the server refuses a request, and kept for as long as the tab.

import { byId, onPress, setNotice, setText } from "./dom.js";
import { stored } from "./storage.js";

const HEADER = "x-api-key"; // which leaves Authorization to a proxy's own login
const [dialog, field, button] = ["key-dialog", "key", "key-button"].map(byId);
const key = stored("sessionStorage", `key ${location.pathname}`);
let locked = false;
let asking = null;
let reading = null; // of the server, with the key that was last entered

/** Whether the server has refused the last key, or wants one. */
export const isLocked = () => locked;

export function keyHeaders() {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const bytes = new TextEncoder().encode(key.value);
  return key.value ? { [HEADER]: String.fromCharCode(...bytes) } : {};
}

/** Given the headers that were refused. A late refusal of an earlier key is ignored. */
export function keyWasRefused(refused) {
  if (locked || refused[HEADER] !== keyHeaders()[HEADER]) return;
  const problem = key.value && "The server did not accept that key. Check it, and enter it again.";
  setKey("");
  askForKey({ problem });
}

/** Resolves to whether a key was entered, once the server has been read with it. */
export function askForKey({ title = "This server needs a key", problem = "" } = {}) {
  if (dialog.open) return asking;
  setText(byId("key-title"), title);
  setNotice(byId("key-refused"), problem);
  dialog.returnValue = "";
  dialog.showModal();
  asking = new Promise((resolve) => {
    const settle = () => resolve(Boolean(dialog.returnValue) && reading.then(() => true));
    dialog.addEventListener("close", settle, { once: true });
  });
  return asking;
}

/** Asks until the server takes a key. Resolves to false if the user gives up. */
export async function unlock() {
  while (locked) if (!(await askForKey())) return false;
  return true;
}

export function startKey(read) {
  drawButton();
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!field.value.trim()) return;
    setKey(field.value.trim());
    field.value = "";
    dialog.close("entered");
    reading = read();
  });
  onPress(byId("key-cancel"), () => dialog.close());
  onPress(button, () => {
    if (locked) return askForKey();
    key.value = "";
    location.reload(); // what the key has shown goes with it
  });
}

function setKey(value) {
  key.value = value;
  locked = !value;
  drawButton();
}

function drawButton() {
  button.hidden = !locked && !key.value;
  setText(button, locked ? "Enter key" : "Forget key");
}

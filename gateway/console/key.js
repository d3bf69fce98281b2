// The API key: asked for when the server refuses a request, and kept for as long as the tab.

import { announce, byId, onPress, setNotice, setText } from "./dom.js";
import { stored } from "./storage.js";

const HEADER = "x-api-key"; // which leaves Authorization to a proxy's own login
const REFUSED = "The server did not accept that key. Check it, and enter it again.";
const CHECK_MS = 10_000;
const [dialog, field, button] = ["key-dialog", "key", "key-button"].map(byId);
const key = stored("sessionStorage", `key ${location.pathname}`);
const listeners = []; // to a change of the key
let name = null; // of the key in use, as the server calls it
let locked = false;
let question = null; // of the open dialog: whether it `needsAdmin`, and the promise of its `answer`
let reading = null; // of the server, with the key that was last entered

/** Whether the server has refused the last key, or wants one. */
export const isLocked = () => locked;

/** Empty if no key is in use, and null until the server has been read with the one that is. */
export const nameOfKey = () => (key.value ? name : "");

export function noteKeyName({ usage }) {
  name = usage.caller;
}

/** Call `listener` when the key is replaced or refused. */
export function watchKey(listener) {
  listeners.push(listener);
}

export function keyHeaders(text = key.value) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const bytes = new TextEncoder().encode(text);
  return text ? { [HEADER]: String.fromCharCode(...bytes) } : {};
}

/** Given the headers that were refused. A late refusal of an earlier key is ignored. */
export function keyWasRefused(refused) {
  if (locked || refused[HEADER] !== keyHeaders()[HEADER]) return;
  const problem = key.value && REFUSED;
  setKey("");
  askForKey({ problem });
}

/** Resolves to whether the server took a new key, once the server has been read with it. */
export function askForKey({ title = "This server needs a key", problem = "", needsAdmin } = {}) {
  if (dialog.open) return question.answer;
  setText(byId("key-title"), title);
  setNotice(byId("key-refused"), problem);
  field.value = "";
  dialog.returnValue = "";
  dialog.showModal();
  const answer = new Promise((resolve) => {
    const settle = () => resolve(Boolean(dialog.returnValue) && reading.then(() => true));
    dialog.addEventListener("close", settle, { once: true });
  });
  question = { needsAdmin, answer };
  return answer;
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
    if (field.value.trim()) tryKey(field.value.trim(), read);
  });
  onPress(byId("key-cancel"), () => dialog.close());
  onPress(button, () => {
    if (locked) return askForKey();
    key.value = "";
    location.reload(); // what the key has shown goes with it
  });
}

/** A key takes the place of the one in use only once the server has accepted it. */
async function tryKey(text, read) {
  const asked = question;
  const problem = await problemWithKey(text, asked.needsAdmin);
  if (!dialog.open || question !== asked) return;
  if (problem) {
    field.select();
    return setNotice(byId("key-refused"), problem);
  }
  setKey(text);
  field.value = "";
  reading = read();
  dialog.close("entered");
  announce("The server took the key.");
}

async function problemWithKey(text, needsAdmin) {
  const options = { headers: keyHeaders(text), signal: AbortSignal.timeout(CHECK_MS) };
  try {
    const response = await fetch("status", { ...options, cache: "no-store" });
    if (response.status === 401) return REFUSED;
    if (!response.ok) return `The key could not be checked: HTTP status ${response.status}.`;
    const { admin } = await response.json();
    return needsAdmin && !admin ? "That key is not an admin's. Check it, and enter it again." : "";
  } catch {
    return "The key could not be checked, because the server does not answer.";
  }
}

function setKey(value) {
  key.value = value;
  name = null;
  locked = !value;
  drawButton();
  for (const listener of listeners) listener();
}

function drawButton() {
  button.hidden = !locked && !key.value;
  setText(button, locked ? "Enter key" : "Forget key");
}

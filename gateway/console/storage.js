// What outlives a reload. docs/console.md describes the format.

const PREFIX = "slotpool ";
const VERSION = 1;

/** A string, where the browser allows that. */
export function stored(area, name) {
  const item = PREFIX + name;
  let value = ifAllowed(() => window[area].getItem(item)) ?? "";
  return {
    get value() {
      return value;
    },
    set value(text) {
      value = text;
      ifAllowed(() => (text ? window[area].setItem(item, text) : window[area].removeItem(item)));
    },
  };
}

// Servers behind one proxy share an origin, and differ in their paths.
const itemOf = (kind, id) => `${PREFIX}${kind} ${location.pathname} ${id}`;
const idIn = (item, kind) =>
  item?.startsWith(itemOf(kind, "")) ? item.slice(itemOf(kind, "").length) : null;

const unsaved = new Map(); // by item: functions that try to write it again
let onTrouble = () => {};

/** `listener` is given the latest error while anything is unsaved, and null once all is saved. */
export function watchSaving(listener) {
  onTrouble = listener;
}

/** If `write` throws, it is tried again when there may be room. */
export async function persist(item, write) {
  unsaved.delete(item);
  try {
    await write();
    if (!unsaved.size) onTrouble(null);
  } catch (error) {
    unsaved.set(item, write);
    onTrouble(error);
  }
}

export const retrySaving = () => Promise.all([...unsaved].map((entry) => persist(...entry)));

/** With null, the record is deleted. */
export function writeRecord(kind, id, record) {
  const item = itemOf(kind, id);
  if (!record) return persist(item, () => ifAllowed(() => localStorage.removeItem(item)));
  const text = JSON.stringify({ version: VERSION, ...record });
  return persist(item, () => localStorage.setItem(item, text));
}

/** Null if there is none, if it is damaged, or if a later release wrote it. */
export function readRecord(kind, id) {
  const { version, ...record } =
    ifAllowed(() => JSON.parse(localStorage.getItem(itemOf(kind, id)))) ?? {};
  return version === VERSION ? record : null;
}

export const recordIds = (kind) =>
  (ifAllowed(() => Object.keys(localStorage)) ?? []).map((item) => idIn(item, kind)).filter(Boolean);

/** `listener` is given the id of each record that another tab writes or deletes. */
export function watchRecords(kind, listener) {
  addEventListener("storage", ({ key }) => idIn(key, kind) && listener(idIn(key, kind)));
}

/** Not randomUUID, which a page that came over plain HTTP lacks. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(2)), (n) => n.toString(36)).join("");

function ifAllowed(use) {
  try {
    return use();
  } catch {
    return null; // the user has blocked site data, or it is no JSON
  }
}

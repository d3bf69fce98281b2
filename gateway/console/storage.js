// What outlives a reload, and is shared by all tabs. docs/console.md describes the format.

const PREFIX = "slotpool ";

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

const unsaved = new Map(); // by item: functions that try to write it again
const waiting = []; // functions to call once nothing is unsaved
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
    if (unsaved.size) return;
    onTrouble(null);
    for (const act of waiting.splice(0)) act();
  } catch (error) {
    unsaved.set(item, write);
    onTrouble(error);
  }
}

/** Call `act` now if the browser has taken all records so far, and else as soon as it has. */
export function whenSaved(act) {
  if (unsaved.size) waiting.push(act);
  else act();
}

export const retrySaving = () => Promise.all([...unsaved].map((entry) => persist(...entry)));

/**
 * The records of one kind in local storage, with a copy in memory that follows the other tabs.
 *
 * Tabs cannot lock local storage. So each record is small enough that one action writes it, and
 * no tab writes a record that it has not changed.
 */
export class Records {
  nUnreadable = 0; // damaged, or of another version
  #byId = new Map();
  #listeners = [];
  #prefix;
  #version;
  #isValid;
  #merge;

  /** `merge` is given two tabs' copies of a record, and returns the one to keep. */
  constructor(kind, { version, isValid = () => true, merge = (older, newer) => newer }) {
    // Servers behind one proxy share an origin, and differ in their paths.
    this.#prefix = `${PREFIX}${kind} ${location.pathname} `;
    this.#version = version;
    this.#isValid = isValid;
    this.#merge = merge;
    for (const item of ifAllowed(() => Object.keys(localStorage)) ?? []) {
      if (!item.startsWith(this.#prefix)) continue;
      const record = this.#read(item.slice(this.#prefix.length));
      if (record) this.hold(record);
      else this.nUnreadable += 1;
    }
    addEventListener("storage", (event) => this.#follow(event));
  }

  get(id) {
    return this.#byId.get(id);
  }

  all() {
    return Array.from(this.#byId.values());
  }

  /** Call `listener` after another tab has written or deleted a record. */
  watch(listener) {
    this.#listeners.push(listener);
  }

  /** Change a record in this tab's memory only. */
  hold(record) {
    this.#byId.set(record.id, record);
  }

  /** Write a record at once. */
  put(record) {
    const { id, ...fields } = record;
    const [item, text] = [this.#prefix + id, JSON.stringify({ version: this.#version, ...fields })];
    this.hold(record);
    persist(item, () => localStorage.setItem(item, text));
  }

  /** Write some fields of a record, and keep the others as the last tab left them. */
  update(id, fields) {
    const latest = unsaved.has(this.#prefix + id) ? null : this.#read(id);
    this.put({ ...this.get(id), ...latest, ...fields, id });
  }

  delete(id) {
    const item = this.#prefix + id;
    this.#byId.delete(id);
    persist(item, () => ifAllowed(() => localStorage.removeItem(item)));
  }

  #read(id) {
    const { version, ...fields } =
      ifAllowed(() => JSON.parse(localStorage.getItem(this.#prefix + id))) ?? {};
    return version === this.#version && this.#isValid(fields) ? { ...fields, id } : null;
  }

  #follow({ key: item, newValue }) {
    if (!item?.startsWith(this.#prefix)) return;
    const id = item.slice(this.#prefix.length);
    if (newValue === null) this.delete(id); // this tab may have written it since
    const [ours, theirs] = [this.get(id), this.#read(id)];
    if (theirs && unsaved.has(item)) {
      this.put(this.#merge(theirs, ours)); // the other tab has not seen this tab's change
    } else if (theirs) {
      const kept = ours ? this.#merge(ours, theirs) : theirs;
      if (kept === theirs) this.hold(kept);
      else this.put(kept);
    }
    for (const listener of this.#listeners) listener();
  }
}

/** Not randomUUID, which a page that came over plain HTTP lacks. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

function ifAllowed(use) {
  try {
    return use();
  } catch {
    return null; // the user has blocked site data, or it is no JSON
  }
}

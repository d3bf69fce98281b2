// Attached images. They are kept in IndexedDB, since local storage has room for only a few.

import { element } from "../dom.js";
import { newId, persist } from "../storage.js";

const STORE = "images";
const VERSION = 1;
const KEPT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];
const MOST_BYTES = 2 * 2 ** 20;
const MOST_PIXELS = 2048; // along a side

const known = new Map(); // data URLs, by id
let database = null;

/** Resolves to its id. Rejects a file that is no image. */
export async function keepImage(file) {
  const [id, url] = [newId(), await dataUrl(await fitted(file))];
  known.set(id, url);
  await persist(id, () => known.has(id) && transact("readwrite", (store) => store.put(url, id)));
  return id;
}

/** Null if the browser has dropped it. */
export async function imageUrl(id) {
  return known.get(id) ?? (await transact("readonly", (store) => store.get(id)).catch(() => null));
}

export async function deleteImage(id) {
  known.delete(id);
  await persist(id, () => transact("readwrite", (store) => store.delete(id)).catch(() => null));
}

export async function drawImage(image, id) {
  if (image.dataset.id === id) return;
  image.dataset.id = id;
  const url = await imageUrl(id);
  if (image.dataset.id !== id) return;
  image.alt = url ? "An attached image" : "An image that this browser no longer has";
  if (url) image.src = url;
  else image.removeAttribute("src");
}

/** Each turn sends all images again, so a phone's photograph is made smaller. */
async function fitted(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(MOST_PIXELS / Math.max(bitmap.width, bitmap.height), 1);
  if (scale === 1 && file.size <= MOST_BYTES && KEPT_AS_THEY_ARE.includes(file.type)) return file;
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = element("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return new Promise((resolve) => context.canvas.toBlob(resolve, "image/jpeg", 0.9));
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

async function transact(mode, use) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("slotpool", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction(STORE, mode);
  const request = use(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result ?? null);
    transaction.onabort = () => reject(transaction.error); // also when there is no room
  });
}

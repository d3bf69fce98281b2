// Where a message is written: its text and its images. It shows this tab's draft for the open
// chat, and offers the chat's other drafts.

import {
  announce,
  byId,
  onActions,
  onPress,
  setChildren,
  setKeyedChildren,
  setNotice,
  setText,
  setUsable,
} from "../dom.js";
import { currentChat, releaseImages } from "./chats.js";
import { drafts, isSetAside, otherDrafts, saveDraft, shownDraft, takeDraft } from "./drafts.js";
import { drawImage, keepImage } from "./images.js";

const EXCERPT_CHARACTERS = 200;
const [form, field, picker, list] = ["composer", "message", "picker", "attached"].map(byId);
const hasKeyboard = matchMedia("(hover: hover)");
let attaching = Promise.resolve();

export const currentDraft = () => shownDraft(currentChat().id);

export const setComposerNotice = (text) => setNotice(byId("composer-problem"), text);

export const focusComposer = () => field.focus({ preventScroll: true });

/** `onChange` is called when the user has taken up or discarded another draft. */
export function startComposer({ onSend, onChange }) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await attaching;
    onSend();
  });
  field.addEventListener("input", () => saveDraft({ ...currentDraft(), text: field.value }));
  field.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!hasKeyboard.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    form.requestSubmit();
  });
  startAttaching();
  startOtherDrafts(onChange);
}

export function drawComposer(chat = currentChat()) {
  const { text, images, edit } = shownDraft(chat.id);
  if (field.value !== text) field.value = text;
  if (!chat.isBusy && document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = !chat.isBusy;
  byId("editing").hidden = !edit;
  setUsable(byId("send"), !chat.isBusy);
  setChildren(list, "attachment", images, (item, id, part) => {
    item.dataset.id = id;
    drawImage(part("img"), id);
  });
  setKeyedChildren(byId("other-drafts"), "draft", otherDrafts(chat.id), ({ id }) => id, drawOther);
}

function drawOther(item, draft, part) {
  const kind = draft.edit ? "Unsent edit" : "Draft";
  const excerpt = draft.text.slice(0, EXCERPT_CHARACTERS) || "An image";
  setText(part("span"), `${kind}${isSetAside(draft) ? "" : " from another tab"}: ${excerpt}`);
}

function startOtherDrafts(onChange) {
  const withDraft = (act) => (button) => {
    const { key } = button.parentElement.dataset;
    const draft = otherDrafts(currentChat().id).find(({ id }) => id === key);
    if (draft) act(draft);
    onChange();
    focusComposer();
  };
  onActions(byId("other-drafts"), {
    use: withDraft(takeDraft),
    discard: withDraft(({ id, images }) => {
      if (!confirm("Discard this draft?")) return;
      drafts.delete(id);
      releaseImages(images);
      announce("The draft is discarded.");
    }),
  });
}

function startAttaching() {
  onPress(byId("attach"), () => picker.click());
  picker.addEventListener("change", () => {
    attach(picker.files);
    picker.value = "";
  });
  field.addEventListener("paste", (event) => attach(event.clipboardData.files));
  for (const type of ["dragover", "drop"]) {
    byId("chat-panel").addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
  onActions(list, { remove: (button) => detach(button.parentElement.dataset.id) });
}

function attach([...files]) {
  const chatId = currentChat().id;
  if (files.length) setComposerNotice("");
  for (const file of files) {
    attaching = attaching.then(async () => {
      try {
        const id = await keepImage(file);
        const draft = shownDraft(chatId);
        saveDraft({ ...draft, images: [...draft.images, id] });
      } catch {
        setComposerNotice(`${file.name} is no image that this browser reads. Try PNG or JPEG.`);
      }
      drawComposer();
    });
  }
}

function detach(id) {
  const draft = currentDraft();
  saveDraft({ ...draft, images: draft.images.filter((other) => other !== id) });
  releaseImages([id]);
  setComposerNotice("");
  drawComposer();
  focusComposer();
}

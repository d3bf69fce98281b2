// Where a message is written: its text and its images. It shows the open conversation's draft.

import { byId, onActions, onPress, setChildren, setNotice, setUsable } from "../dom.js";
import { currentConversation, releaseImages } from "./conversations.js";
import { drawImage, keepImage } from "./images.js";

const [form, field, picker, list] = ["composer", "message", "picker", "attached"].map(byId);
const hasKeyboard = matchMedia("(hover: hover)");
let attaching = Promise.resolve();

/** The draft, or the earlier message that is being edited in its place. */
export const messageOf = ({ draft }) => draft.edit ?? draft;

export const setComposerNotice = (text) => setNotice(byId("composer-problem"), text);

export const focusComposer = () => field.focus({ preventScroll: true });

export function startComposer(onSend) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await attaching;
    onSend();
  });
  field.addEventListener("input", () => {
    messageOf(currentConversation()).text = field.value;
    currentConversation().saveDraft();
  });
  field.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!hasKeyboard.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    form.requestSubmit();
  });
  startAttaching();
}

export function drawComposer() {
  const conversation = currentConversation();
  const { text, images } = messageOf(conversation);
  if (field.value !== text) field.value = text;
  if (!conversation.running && document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = !conversation.running;
  byId("editing").hidden = !conversation.draft.edit;
  setUsable(byId("send"), !conversation.running);
  setChildren(list, "attachment", images, (item, id, part) => {
    item.dataset.id = id;
    drawImage(part("img"), id);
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
  const conversation = currentConversation();
  const message = messageOf(conversation);
  if (files.length) setComposerNotice("");
  for (const file of files) {
    attaching = attaching.then(async () => {
      try {
        message.images.push(await keepImage(file));
      } catch {
        setComposerNotice(`${file.name} is no image that this browser reads. Try PNG or JPEG.`);
      }
      conversation.saveDraft();
      drawComposer();
    });
  }
}

function detach(id) {
  const message = messageOf(currentConversation());
  message.images = message.images.filter((other) => other !== id);
  currentConversation().saveDraft();
  releaseImages([id]);
  setComposerNotice("");
  drawComposer();
  focusComposer();
}

// The list of chats: open, rename, download or delete one.

import { announce, byId, onActions, onPress, setKeyedChildren, setText } from "../dom.js";
import { counted, line, moment } from "../format.js";
import { allChats, chatById, deleteChat, openChat, releaseImages } from "./chats.js";
import { download } from "./download.js";
import { NEW_CHAT, adoptDrafts, deleteDrafts } from "./drafts.js";
import { oldChats } from "./migration.js";
import { stopReply } from "./replies.js";

const [list, toggle] = ["conversations", "list-toggle"].map(byId);
const [dialog, titleField] = ["rename-dialog", "title"].map(byId);

/** `onChange` is told whether the user chose a chat. */
export function startList(onChange) {
  const chatOf = (button) => chatById(button.parentElement.dataset.key);
  const choose = (id) => {
    openChat(id);
    adoptDrafts(id);
    showList(false);
    onChange(true);
  };
  onPress(toggle, () => showList(toggle.ariaExpanded !== "true"));
  onPress(byId("new-chat"), () => choose(NEW_CHAT));
  onActions(list, {
    open: (button) => choose(chatOf(button).id),
    rename: (button) => askForTitle(chatOf(button)),
    download: (button) => download(chatOf(button)),
    delete: (button) => {
      const { id, title } = chatOf(button);
      if (!confirm(`Delete “${title}”?`)) return;
      remove(chatById(id));
      announce(`Deleted “${title}”.`);
      onChange(false);
      byId("new-chat").focus();
    },
  });
  onPress(byId("rename-cancel"), () => dialog.close());
  byId("rename-form").addEventListener("submit", (event) => {
    event.preventDefault();
    chatById(dialog.dataset.chat).rename(titleField.value);
    dialog.close();
    onChange(false);
  });
}

/** Where there is room for it beside the transcript, it is always shown. */
export function showList(shown) {
  toggle.ariaExpanded = String(shown);
  byId("chat-panel").classList.toggle("listing", shown);
}

export function drawList(current) {
  const chats = allChats();
  byId("no-conversations").hidden = chats.length > 0;
  setKeyedChildren(list, "conversation", chats, ({ id }) => id, (item, chat, part) => {
    const when = chat.isBusy ? "replying" : moment(chat.updated);
    part("[data-action=open]").ariaCurrent = chat.id === current.id ? "true" : null;
    setText(part(".title"), chat.title);
    setText(part(".facts"), line(counted(chat.path.length, "turn"), when));
  });
}

function askForTitle({ id, title }) {
  dialog.dataset.chat = id;
  titleField.value = title;
  dialog.showModal();
  titleField.select();
}

function remove(chat) {
  if (chat.id === NEW_CHAT) return; // another tab has deleted it
  const images = deleteDrafts(chat.id);
  chat.openTurns.forEach(stopReply);
  oldChats.delete(chat.id); // if storage was too full to convert it
  deleteChat(chat);
  releaseImages(images);
}

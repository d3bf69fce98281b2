// The list of conversations: open, download or delete one.

import { byId, element, onActions, onPress, setChildren, setText } from "../dom.js";
import { counted, line, moment } from "../format.js";
import {
  conversations,
  currentConversation,
  deleteConversation,
  open,
} from "./conversations.js";

const [list, toggle] = ["conversations", "list-toggle"].map(byId);

/** `onChange` is told whether the user chose a conversation. */
export function startList(onChange) {
  const chosenBy = (button) => conversations().find((c) => c.id === button.parentElement.dataset.id);
  const choose = (conversation) => {
    open(conversation);
    showList(false);
    onChange(true);
  };
  onPress(toggle, () => showList(toggle.ariaExpanded !== "true"));
  onPress(byId("new-chat"), () => choose());
  onActions(list, {
    open: (button) => choose(chosenBy(button)),
    download: (button) => download(chosenBy(button)),
    delete: (button) => {
      const conversation = chosenBy(button);
      if (!confirm(`Delete “${conversation.title}”?`)) return;
      deleteConversation(conversation);
      onChange(false);
      if (!button.isConnected) byId("new-chat").focus();
    },
  });
}

/** Where there is room for it beside the transcript, it is always shown. */
export function showList(shown) {
  toggle.ariaExpanded = String(shown);
  byId("chat-panel").classList.toggle("listing", shown);
}

export function drawList() {
  byId("no-conversations").hidden = conversations().length > 0;
  setChildren(list, "conversation", conversations(), (item, conversation, part) => {
    const { id, title, turns, updated, running } = conversation;
    item.dataset.id = id;
    part("[data-action=open]").ariaCurrent = conversation === currentConversation() ? "true" : null;
    setText(part(".title"), title);
    const when = running ? "replying" : moment(updated);
    setText(part(".facts"), line(counted(turns.length, "turn"), when));
  });
}

/** As Markdown, with its draft. */
export function download({ turns, draft }) {
  const sections = [
    ...turns.flatMap(({ question, model, answer }) => [["You", question], [model, answer]]),
    ["Edit", draft.edit?.text],
    ["Draft", draft.text],
  ];
  const text = sections.filter(([, body]) => body).map(([who, body]) => `## ${who}\n\n${body}\n`);
  const href = URL.createObjectURL(new Blob([text.join("\n")], { type: "text/markdown" }));
  element("a", { href, download: "chat.md" }).click();
  URL.revokeObjectURL(href);
}

// Telling the user while the browser does not keep what they write.

import { byId, onActions, setText } from "../dom.js";
import { retrySaving, watchSaving } from "../storage.js";
import { currentChat } from "./chats.js";
import { download } from "./download.js";
import { showList } from "./list.js";

const FULL =
  "The browser's storage is full, so the latest changes last only while this page is open." +
  " Delete an old chat to make room, or download this one.";
const BLOCKED =
  "The browser does not let this page store anything, so chats last only while it is open." +
  " Allow its site data, or download this chat.";

const notice = byId("unsaved");

export function startSaving() {
  watchSaving((error) => {
    notice.hidden = !error;
    setText(notice.querySelector("p"), error?.name === "QuotaExceededError" ? FULL : BLOCKED);
  });
  onActions(notice, { list: () => showList(true), download: () => download(currentChat()) });
  addEventListener("storage", retrySaving); // another tab may have made room
  addEventListener("beforeunload", (event) => notice.hidden || event.preventDefault());
}

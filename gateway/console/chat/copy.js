// The copy buttons.

import { announce, element, setText } from "../dom.js";

const SHOWN_MS = 1500;

export async function copy(button, text) {
  // A page that came over plain HTTP from another host has no navigator.clipboard.
  const copying = navigator.clipboard?.writeText(text).then(() => true, () => false);
  const outcome = (await (copying ?? copySelection(button, text))) ? "Copied" : "Not copied";
  setText(button, outcome);
  announce(outcome);
  setTimeout(() => setText(button, "Copy"), SHOWN_MS);
}

function copySelection(button, value) {
  const field = element("textarea", { value, className: "unseen", readOnly: true });
  button.after(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  button.focus();
  return copied;
}

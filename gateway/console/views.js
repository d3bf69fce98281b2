// Which view is shown. It is in the address, so a reload and the Back button keep to it.

import { byId } from "./dom.js";

const links = Array.from(byId("views").children);

export const currentView = () => document.body.dataset.view;

export function startViews() {
  addEventListener("hashchange", draw);
  draw();
  // A long status makes the masthead taller, and the chat sticks below it.
  new ResizeObserver(([{ target }]) => {
    document.body.style.setProperty("--masthead", `${target.offsetHeight}px`);
  }).observe(document.querySelector(".masthead"));
}

function draw() {
  const chosen = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) link.ariaCurrent = link === chosen ? "page" : null;
  document.body.dataset.view = chosen.hash.slice(1);
  scrollTo(0, 0);
}

// Light or dark: the system's choice, until the user makes another.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const button = byId("theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const chosen = stored("localStorage", "theme");

const ofSystem = () => (system.matches ? "dark" : "light");
const other = () => ((chosen.value || ofSystem()) === "dark" ? "light" : "dark");

export function startTheme() {
  draw();
  system.addEventListener("change", draw);
  button.addEventListener("click", () => {
    chosen.value = other() === ofSystem() ? "" : other();
    draw();
  });
}

function draw() {
  document.documentElement.style.colorScheme = chosen.value;
  button.title = button.ariaLabel = other() === "dark" ? "Dark theme" : "Light theme";
}

// The plots of traffic.

import { byId, setChildren, setChoices, setText } from "./dom.js";
import { duration, short, whole } from "./format.js";
import { SPAN_SECONDS, runs } from "./history.js";

// `floor` is the lowest top of the axis. An interval for which `read` gives NaN has no point.
const PLOTS = [
  {
    id: "generated",
    title: "Generation",
    unit: "tokens/s",
    floor: 10,
    format: short,
    read: (interval) => interval.generated / interval.seconds,
  },
  {
    id: "prompted",
    title: "Prefill",
    unit: "tokens/s",
    floor: 10,
    format: short,
    read: (interval) => interval.prompted / interval.seconds,
  },
  {
    id: "waiting",
    title: "Queue",
    unit: "waiting",
    floor: 4,
    format: whole,
    read: (interval) => interval.waiting,
  },
  {
    id: "first-token",
    title: "First token",
    unit: "mean",
    floor: 0.01,
    format: duration,
    read: (interval) => interval.firstTokenSeconds / interval.firstTokens,
    dotted: true,
  },
];

const select = byId("plotted");

export function startPlots() {
  select.addEventListener("change", drawAll);
  drawAll();
}

export function drawPlots(models) {
  setChoices(select, [["", "All models"], ...models.map(({ name }) => [name, name])]);
  select.hidden = models.length < 2;
  drawAll();
}

function drawAll() {
  const intervals = runs(select.value);
  setChildren(byId("plots"), "plot", PLOTS, (figure, plot) => draw(figure, plot, intervals));
}

function draw(figure, { id, title, unit, floor, format, read, dotted }, intervals) {
  const part = (selector) => figure.querySelector(selector);
  const point = (interval) => ({ age: interval.age, value: read(interval) });
  const lines = intervals.map((run) => run.map(point).filter(({ value }) => !Number.isNaN(value)));
  const values = lines.flat().map(({ value }) => value);
  const [latest, peak] = [lines.at(-1).at(-1), Math.max(0, ...values)];
  const top = roundUp(Math.max(peak, floor));

  figure.dataset.plot = id;
  figure.classList.toggle("dotted", Boolean(dotted));
  setText(part(".title"), title);
  setText(part(".value"), latest ? format(latest.value) : "–");
  setText(part(".unit"), unit);
  setText(part(".top"), format(top));
  setText(part(".span"), `${SPAN_SECONDS / 60} min ago`);
  const summary = values.length ? `peak ${format(peak)} ${unit}` : "nothing yet";
  part("svg").setAttribute("aria-label", `${title}: ${summary}`);

  const placed = lines
    .filter((line) => line.length)
    .map((line) => line.map(({ age, value }) => [1 - age / SPAN_SECONDS, 1 - value / top]))
    .map((line) => line.map((shares) => shares.map((share) => (100 * share).toFixed(2))));
  part(".line").setAttribute("d", placed.map(dotted ? dots : stroke).join(""));
  part(".area").setAttribute("d", dotted ? "" : placed.map(area).join(""));
}

const stroke = (points) => `M${points.join("L")}`;
const area = (points) => `${stroke(points)}V100H${points[0][0]}Z`;
const dots = (points) => points.map((point) => `M${point}h0`).join(""); // the round caps show

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step >= value / power);
}

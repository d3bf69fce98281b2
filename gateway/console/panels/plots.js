// The plots of traffic.

import { byId, setChildren, setText } from "../dom.js";
import { duration, short, whole } from "../format.js";
import { sum } from "../snapshot.js";
import { offerFilter } from "./filter.js";
import { SPAN_SECONDS, runs } from "./history.js";

// `floor` is the lowest top of the axis. An interval for which `read` gives NaN has no point.
// The figure above a plot is its latest point, unless it has a `headline` of its own.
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
    headline: meanFirstToken,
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

export function drawPlots({ models }) {
  offerFilter(select, models);
  drawAll();
}

function drawAll() {
  const intervals = runs(select.value);
  setChildren(byId("plots"), "plot", PLOTS, (...drawn) => draw(...drawn, intervals));
}

function meanFirstToken(intervals) {
  const n = sum(intervals, (interval) => interval.firstTokens);
  const seconds = sum(intervals, (interval) => interval.firstTokenSeconds);
  return n ? { value: seconds / n, unit: `mean of ${whole(n)}` } : null;
}

function draw(figure, { id, title, unit, floor, format, read, headline, dotted }, part, intervals) {
  const point = (interval) => ({ age: interval.age, value: read(interval) });
  const lines = intervals.map((run) => run.map(point).filter(({ value }) => !Number.isNaN(value)));
  const values = lines.flat().map(({ value }) => value);
  const shown = headline ? headline(intervals.flat()) : lines.at(-1).at(-1);
  const peak = Math.max(0, ...values);
  const top = roundUp(Math.max(peak, floor));

  figure.dataset.plot = id;
  figure.classList.toggle("dotted", Boolean(dotted));
  setText(part(".title"), title);
  setText(part(".value"), shown ? format(shown.value) : "–");
  setText(part(".unit"), shown?.unit ?? unit);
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

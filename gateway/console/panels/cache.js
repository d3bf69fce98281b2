// The cache's tiers, and why prompts missed them.

import { byId, setChildren, setNotice, setShare, setText } from "../dom.js";
import { bytes, counted, line, moment, percent, short, whole } from "../format.js";
import { sum } from "../snapshot.js";
import { offerFilter } from "./filter.js";

// Each model reports the whole of a tier that is `shared`.
const TIERS = [
  { tier: "device", title: "Device", off: "Empty: no model is loaded" },
  { tier: "host", title: "Host", off: "Off: see --cache-ram", shared: true },
  { tier: "disk", title: "Disk", off: "Off: see --cache-dir", shared: true },
];
const CAUSES = {
  new: "Nothing cached goes further, as with any next turn.",
  changed: "A cached prompt differs. The log's changed_at says where: look for a timestamp.",
  evicted: "It was cached once. A larger --cache-ram or --cache-disk would keep it.",
  disabled: "The request turned caching off, or asked for its prompt's scores.",
};

const select = byId("cached");
const lastSizes = new Map(); // of the shared tiers, which only a loaded model measures
let latest = null;

export function startCache() {
  select.addEventListener("change", () => drawCache(latest));
}

export function drawCache(snapshot) {
  latest = snapshot;
  offerFilter(select, snapshot.models);
  const models = snapshot.models.filter(({ name }) => !select.value || name === select.value);
  const values = (metric, labels) =>
    models.map(({ name }) => snapshot.metrics.value(`cache_${metric}`, { model: name, ...labels }));
  const cached = sum(models, ({ figures }) => figures.cached);
  const all = cached + sum(models, ({ figures }) => figures.prompted);
  const saved = `${percent(cached, all)} of ${short(all)} prompt tokens came from a cache`;
  setText(byId("cache-summary"), all ? saved : "No prompt has come yet");
  setChildren(byId("tiers"), "tier", TIERS, (_, tier, part) => drawTier(tier, part, values));
  drawMisses(values);
}

const total = (numbers) => sum(numbers, (n) => n);

function drawTier({ tier, title, off, shared }, part, values) {
  const read = (metric) => values(`tier_${metric}`, { tier });
  const size = (metric) => (shared ? Math.max(0, ...read(metric)) : total(read(metric)));
  const [hits, tokens] = [total(read("hits_total")), total(read("tokens_total"))];
  const nUnwritable = total(read("unwritable_workers"));
  const isReported = values("tier_limit_bytes", { tier: "device" }).some(Boolean);
  const measured = { used: size("used_bytes"), limit: size("limit_bytes"), at: latest.at };
  const isUnmeasured = shared && !isReported;
  const key = `${tier} ${select.value}`;
  if (!isUnmeasured) lastSizes.set(key, measured);
  const { used, limit, at } = lastSizes.get(key) ?? {};
  setText(part("h3"), title);
  setText(part(".value"), limit ? bytes(used) : "–");
  setText(part(".unit"), limit ? `of ${bytes(limit)}` : at ? off : "Not measured");
  const since = limit ? `This is its size at ${moment(at)}. ` : "";
  const note = `${since}Unloading does not empty this tier, but only a loaded model measures it.`;
  setNotice(part(".note"), isUnmeasured && (limit || !at) ? note : "");
  setShare(part(".meter"), used, limit);
  setText(part(".facts"), line(counted(hits, "hit"), `${short(tokens)} tokens`));
  const warning = `${counted(nUnwritable, "worker")} cannot write to it: the log says why.`;
  setNotice(part(".problem"), nUnwritable ? warning : "");
}

function drawMisses(values) {
  const countOf = (cause) => total(values("misses_total", { cause }));
  const misses = Object.keys(CAUSES).map((cause) => [cause, countOf(cause)]);
  const nMisses = sum(misses, ([, n]) => n);
  setChildren(byId("misses"), "miss", misses, (_, [cause, n], part) => {
    setText(part(".label"), cause);
    setText(part(".figure"), whole(n));
    setText(part(".facts"), CAUSES[cause]);
    setShare(part(".meter"), n, nMisses);
  });
}

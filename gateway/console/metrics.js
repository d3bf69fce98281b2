// Prometheus's text format, as far as the console needs it.

const SAMPLE = /^slotpool_(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescaped = (text) => text.replace(/\\(.)/g, (_, c) => (c === "n" ? "\n" : c));

/**
 * The samples as a tree, by their labels: models hold `workers`, which hold `slots`.
 * Each node has its `values` by metric name, less the "slotpool_".
 */
export function parseMetrics(text) {
  const models = new Map();
  for (const row of text.split("\n")) {
    const [, name, labelText, value] = SAMPLE.exec(row) ?? [];
    if (!name) continue;
    const labels = Object.fromEntries(
      Array.from(labelText.matchAll(LABEL), ([, label, text]) => [label, unescaped(text)]),
    );
    let node = child(models, labels.model);
    if (labels.worker) node = child(node.workers, Number(labels.worker));
    if (labels.slot) node = child(node.slots, Number(labels.slot));
    node.values[name] = Number(value);
  }
  return models;
}

export const emptyNode = () => ({ values: {}, workers: new Map(), slots: new Map() });

function child(nodes, key) {
  if (!nodes.has(key)) nodes.set(key, emptyNode());
  return nodes.get(key);
}

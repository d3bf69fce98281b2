// Prometheus's text format, as far as the console needs it.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescaped = (text) => text.replace(/\\(.)/g, (_, c) => (c === "n" ? "\n" : c));

/** Names are given less their "slotpool_". */
export class Metrics {
  #samples = new Map(); // by name
  #values = new Map(); // by name and the labels' values

  constructor(text) {
    for (const row of text.split("\n")) {
      const [, fullName, labelText = "", value] = SAMPLE.exec(row) ?? [];
      if (!fullName || fullName.endsWith("_bucket")) continue;
      const name = fullName.replace(/^slotpool_/, "");
      const labels = Object.fromEntries(
        Array.from(labelText.matchAll(LABEL), ([, label, text]) => [label, unescaped(text)]),
      );
      if (!this.#samples.has(name)) this.#samples.set(name, []);
      this.#samples.get(name).push({ ...labels, value: Number(value) });
      this.#values.set(keyOf(name, labels), Number(value));
    }
  }

  /** Each has its labels, and its `value`. */
  samples(name) {
    return this.#samples.get(name) ?? [];
  }

  /** Of the sample with just these labels, or 0. */
  value(name, labels = {}) {
    return this.#values.get(keyOf(name, labels)) ?? 0;
  }
}

const keyOf = (name, labels) => [name, ...Object.entries(labels).sort()].join("\0");

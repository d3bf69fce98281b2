// Each GPU's memory, by model.

import { byId, setChildren, setShare, setText } from "../dom.js";
import { bytes } from "../format.js";
import { sum } from "../snapshot.js";

const N_COLOURS = 6;

export function drawGpus({ models, metrics }) {
  const gpus = metrics.samples("gpu_limit_bytes");
  const colour = (model) => models.findIndex(({ name }) => name === model) % N_COLOURS;
  byId("gpus").parentElement.hidden = !gpus.length;
  setChildren(byId("gpus"), "gpu", gpus, (_, { gpu, name, value: limit }, part) => {
    const used = metrics.value("gpu_used_bytes", { gpu });
    const shares = metrics
      .samples("gpu_model_bytes")
      .filter((sample) => sample.gpu === gpu)
      .map(({ model, value }) => ({ label: model, value, colour: colour(model) }));
    const hidden = used - sum(shares, (share) => share.value); // from this key
    if (hidden > 0) shares.push({ label: "Other models", value: hidden, colour: -1 });
    setText(part("h3"), gpu);
    setText(part(".facts"), name);
    setText(part(".figure"), `${bytes(used)} of ${bytes(limit)}`);
    setChildren(part(".stack"), "segment", shares, (segment, { value, colour }) => {
      segment.dataset.colour = colour;
      setShare(segment, value, Math.max(limit, used));
    });
    const free = { label: "Free", value: Math.max(limit - used, 0), colour: "free" };
    setChildren(part("ul"), "share", [...shares, free], (row, { label, value, colour }, cell) => {
      row.dataset.colour = colour;
      setText(cell(".label"), label);
      setText(cell(".figure"), bytes(value));
    });
  });
}

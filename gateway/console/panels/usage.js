// What each key has used of each model.

import { byId, onPress, setChildren, setShare, setText } from "../dom.js";
import { duration, line, moment, percent, whole } from "../format.js";
import { askForKey } from "../key.js";
import { sum } from "../snapshot.js";

const computed = (row) => row.prompt_tokens - row.cached_tokens + row.generated_tokens;

export function startUsage() {
  onPress(byId("usage-key"), () =>
    askForKey({ title: "An admin key shows the usage of all", needsAdmin: true }),
  );
}

export function drawUsage({ status, usage }) {
  const rows = usage.data.toSorted(
    (a, b) => a.key.localeCompare(b.key) || a.model.localeCompare(b.model),
  );
  const [all, isPartial] = [sum(rows, computed), status.keys && !status.admin];
  const scope = isPartial && `Only that of ${usage.caller}`;
  setText(byId("usage-summary"), line(scope, `Since ${moment(usage.since)}`));
  byId("usage-key").hidden = !isPartial;
  byId("no-usage").hidden = rows.length > 0;
  byId("usage-rows").parentElement.hidden = !rows.length;
  setChildren(byId("usage-rows"), "usage", rows, (_, row, part) => {
    const cells = {
      key: row.key,
      model: row.model || "no model",
      requests: whole(row.requests),
      refused: whole(row.refusals),
      prompt: whole(row.prompt_tokens),
      cached: percent(row.cached_tokens, row.prompt_tokens),
      generated: whole(row.generated_tokens),
      wait: duration(row.requests && row.waiting_seconds / row.requests),
      share: percent(computed(row), all),
    };
    for (const [name, text] of Object.entries(cells)) setText(part(`[data-cell=${name}]`), text);
    setShare(part(".meter"), computed(row), all);
  });
}

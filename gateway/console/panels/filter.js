// A panel's choice between all models and one.

import { setChoices } from "../dom.js";

export function offerFilter(select, models) {
  setChoices(select, [["", "All models"], ...models.map(({ name }) => [name, name])]);
  select.hidden = models.length < 2;
}

// Writing to the page. Text only ever goes in as text.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (name) =>
  byId(`${name}-template`).content.firstElementChild.cloneNode(true);

/** Unchanged text is left alone, which keeps a selection and spares a screen reader. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** The element is hidden while there is no text. */
export function setNotice(element, text) {
  element.hidden = !text;
  setText(element, text);
}

export function setBadge(element, state, text = state) {
  element.dataset.state = state;
  setText(element, text);
}

/** One child for each item, made from a template and reused from one call to the next. */
export function setChildren(parent, template, items, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(fromTemplate(template));
  items.forEach((item, index) => draw(parent.children[index], item));
}

/** Choices are [value, label]. The chosen one stays chosen for as long as it is offered. */
export function setChoices(select, choices) {
  const [values, chosen] = [choices.map(([value]) => value), select.value];
  const same = (value, index) => select.options[index].value === value;
  if (values.length === select.length && values.every(same)) return;
  select.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
  if (values.includes(chosen)) select.value = chosen;
}

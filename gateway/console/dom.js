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

/**
 * One child for each item, made from a template and reused from one call to the next.
 * `draw` is given the child, the item, and a function that finds the child's parts.
 */
export function setChildren(parent, template, items, draw) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(fromTemplate(template));
  for (const [index, item] of items.entries()) {
    const child = parent.children[index];
    draw(child, item, (selector) => child.querySelector(selector));
  }
}

/**
 * Like `setChildren`, but a child stays with its item when the order changes. So the keyboard's
 * focus never passes to another item's button. The child has the item's key as its `data-key`.
 */
export function setKeyedChildren(parent, template, items, keyOf, draw) {
  const [keys, focused] = [new Set(items.map(keyOf)), document.activeElement];
  const children = new Map(Array.from(parent.children, (child) => [child.dataset.key, child]));
  for (const [key, child] of children) if (!keys.has(key)) child.remove();
  let place = parent.firstElementChild;
  for (const item of items) {
    const child = children.get(keyOf(item)) ?? fromTemplate(template);
    child.dataset.key = keyOf(item);
    if (child === place) place = place.nextElementSibling;
    else parent.insertBefore(child, place);
    draw(child, item, (selector) => child.querySelector(selector));
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus();
}

/** Choices are [value, label]. The chosen one stays chosen for as long as it is offered. */
export function setChoices(select, choices) {
  const [values, chosen] = [choices.map(([value]) => value), select.value];
  const same = (value, index) => select.options[index].value === value;
  if (values.length === select.length && values.every(same)) return;
  select.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
  if (values.includes(chosen)) select.value = chosen;
}

/** The second click of a double click is ignored: another button may be there by then. */
export function onPress(element, act) {
  element.addEventListener("click", (event) => event.detail < 2 && act(event));
}

/** For the buttons with a `data-action` inside an element: calls that action with the button. */
export function onActions(parent, actions) {
  onPress(parent, ({ target }) => {
    const button = target.closest("[data-action]");
    if (button && button.ariaDisabled !== "true") actions[button.dataset.action]?.(button);
  });
}

/** Unlike `disabled`, this lets a button keep the keyboard's focus. */
export function setUsable(button, usable) {
  button.ariaDisabled = usable ? null : "true";
}

export function setShare(element, part, whole) {
  element.style.setProperty("--fill", whole ? Math.min(part / whole, 1) : 0);
}

/** For a screen reader. */
export const announce = (text) => setText(byId("spoken"), text);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

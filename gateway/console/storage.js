// A string that outlives a reload, where the browser allows that.

export function stored(area, name) {
  const item = `slotpool ${name}`;
  let value = ifAllowed(() => window[area].getItem(item)) ?? "";
  return {
    get value() {
      return value;
    },
    set value(text) {
      value = text;
      ifAllowed(() => (text ? window[area].setItem(item, text) : window[area].removeItem(item)));
    },
  };
}

function ifAllowed(use) {
  try {
    return use();
  } catch {
    return null; // the user has blocked site data
  }
}

// This script keeps a page's view in the fragment of its address, like #section=episodes&outcome=failed.
// Back, Forward, a reload and a copied link then all show the same view. It needs no other script.
//
// A page never draws in answer to a click. The click changes the address, and `watchAddress` draws.

// A viewer such as Kubeflow's shows a page in a frame that has no address, so the view is kept in memory there.
const HAS_ADDRESS = window.self === window.top;

const addressWatchers = [];
let addressFields = parseAddress();

function parseAddress() {
  return new URLSearchParams(HAS_ADDRESS ? location.hash.slice(1) : "");
}

// Return one field of the address, or "" if the address lacks it.
function readAddress(key) {
  return addressFields.get(key) ?? "";
}

// Return the fragment that `changeAddress` would go to. It can be the `href` of a link.
function formatAddress(changes) {
  const fields = new URLSearchParams(addressFields);
  for (const [key, value] of Object.entries(changes)) {
    if (value === "" || value === null) {
      fields.delete(key);
    } else {
      fields.set(key, value);
    }
  }
  return `#${fields}`;
}

// Set some fields of the address, and keep the others. A value of "" or null removes its field.
// Back undoes the change, unless `replace` merges it with the one before, as suits each letter of a search.
function changeAddress(changes, { replace = false } = {}) {
  const fragment = formatAddress(changes);
  if (fragment === formatAddress({})) {
    return;
  }
  if (HAS_ADDRESS && replace) {
    history.replaceState(null, "", fragment);
  } else if (HAS_ADDRESS) {
    history.pushState(null, "", fragment);
  }
  applyAddress(new URLSearchParams(fragment.slice(1)));
}

// Call `draw` now, and again whenever one of these fields changes.
function watchAddress(keys, draw) {
  addressWatchers.push({ keys, draw });
  draw();
}

function applyAddress(fields) {
  const previous = addressFields;
  addressFields = fields;
  for (const { keys, draw } of addressWatchers) {
    if (keys.some((key) => fields.get(key) !== previous.get(key))) {
      draw();
    }
  }
}

// Keep a menu or a search box equal to one field of the address, and return it.
// A menu's first option is its default, which the address leaves out.
function bindToAddress(control, key) {
  const isMenu = control instanceof HTMLSelectElement;
  let isTyping = false;

  control.addEventListener("input", () => {
    const isDefault = isMenu && control.selectedIndex === 0;
    changeAddress({ [key]: isDefault ? "" : control.value }, { replace: isTyping });
    isTyping = !isMenu;
  });
  control.addEventListener("blur", () => {
    isTyping = false;
  });

  watchAddress([key], () => {
    if (control.value !== readAddress(key)) {
      isTyping = false;
      control.value = readAddress(key);
    }
    if (isMenu && control.selectedIndex < 0) {
      control.selectedIndex = 0;
    }
  });
  return control;
}

// Scroll to an element and focus it, so that the next Tab goes on from there.
function moveFocusTo(element) {
  if (element.tabIndex < 0) {
    element.tabIndex = -1;
  }
  element.focus({ preventScroll: true });
  element.scrollIntoView();
}

// This event follows Back and Forward, a click on a link to a fragment, and an edit of the address.
window.addEventListener("popstate", () => applyAddress(parseAddress()));

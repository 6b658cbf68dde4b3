"use strict";
// These helpers are shared by the other scripts, which page.py joins into one.
// Text from tasks and models only ever becomes a text node, so it is never read as markup.
// No script uses storage, because Kubeflow's viewer has none.

const ENTRIES_PER_PAGE = 12;
const ANY_OPTION = ["", "any"];

// Create an element. A child that is null, undefined or false is skipped, so children can be conditional.
function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

// Decode a list that embedded_data.py has encoded.
async function decodeEmbeddedList(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return restoreSharedTexts(await new Response(stream).json());
}

// Undo share_repeated_texts of embedded_data.py.
function restoreSharedTexts(items) {
  const texts = items.flatMap((item) => item.shared_texts ?? []);
  const restore = (value) => {
    if (value === null || typeof value !== "object") {
      return value;
    }
    if ("$text" in value) {
      return texts[value.$text];
    }
    Object.keys(value).forEach((key) => (value[key] = restore(value[key])));
    return value;
  };
  return texts.length ? items.map(restore) : items;
}

function formatPercent(rate) {
  return rate === null || rate === undefined ? "n/a" : `${Math.round(rate * 100)}%`;
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function distinct(values) {
  return [...new Set(values)];
}

function matchesSearch(text, searchBox) {
  return text.toLowerCase().includes(searchBox.value.toLowerCase());
}

// Create a drop-down menu. Each option is either a text, or a pair of a value and a text.
function createMenu(title, options, onChange) {
  const menu = createElement("select", { "aria-label": title });
  for (const option of options) {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    menu.append(createElement("option", { value }, text));
  }
  menu.addEventListener("change", onChange);
  return menu;
}

function createSearchBox(title, onChange) {
  const input = createElement("input", { type: "search", "aria-label": title, size: 16 });
  input.addEventListener("input", onChange);
  return input;
}

// Create a menu that is kept in one field of the address. It needs address.js, as the next function does.
function createAddressMenu(title, options, addressKey) {
  return bindToAddress(createMenu(title, options, null), addressKey);
}

function createAddressSearchBox(title, addressKey) {
  return bindToAddress(createSearchBox(title, null), addressKey);
}

// Create a row of labelled menus and search boxes. A field that is false is skipped.
function createControls(...fields) {
  const addLabel = (field) => createElement("label", {}, `${field.getAttribute("aria-label")} `, field);
  return createElement("div", { class: "controls" }, ...fields.filter(Boolean).map(addLabel));
}

// Add the first page of items to `list`, and return the button that adds the next page.
function paginate(list, items, pageSize, drawItem) {
  const moreButton = createElement("button", { class: "more" });
  let shown = 0;

  function addPage() {
    const added = items.slice(shown, shown + pageSize).map(drawItem);
    list.append(...added);
    shown += pageSize;
    moreButton.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
    moreButton.hidden = shown >= items.length;
    return added;
  }

  // The focus goes to the first new item, since the button has moved past them all, or is now hidden.
  moreButton.addEventListener("click", () => addPage()[0].querySelector("summary, button")?.focus());
  addPage();
  return moreButton;
}

// Create a collapsed entry of a list. Its body is not drawn until it is first opened.
function createEntry(heading, drawBody) {
  const entry = createElement("details", { class: "entry" }, createElement("summary", {}, ...heading));
  entry.addEventListener("toggle", () => entry.append(...drawBody().filter(Boolean)), { once: true });
  return entry;
}

// Replace the contents of `container` with a list of entries, the first of which is open.
function showEntries(container, items, drawEntry, emptyMessage) {
  const list = createElement("div");
  const moreButton = paginate(list, items, ENTRIES_PER_PAGE, drawEntry);
  if (items.length) {
    list.firstChild.open = true;
    container.replaceChildren(list, moreButton);
  } else {
    container.replaceChildren(createElement("p", { class: "quiet" }, emptyMessage), moreButton);
  }
}

"use strict";
// Text from tasks and models only ever becomes a text node. Kubeflow's viewer has no storage or history.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return made;
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

const percent = (rate) => (rate === null || rate === undefined ? "n/a" : `${Math.round(rate * 100)}%`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const distinct = (values) => [...new Set(values)];

// An option is a text, or a value and a text.
function menu(title, options, onChange) {
  const select = element("select", { "aria-label": title });
  for (const option of options) {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    select.append(element("option", { value }, text));
  }
  select.addEventListener("change", onChange);
  return select;
}

function searchBox(title, onChange) {
  const input = element("input", { type: "search", "aria-label": title, size: 16 });
  input.addEventListener("input", onChange);
  return input;
}

function controls(...fields) {
  const labelled = (field) => element("label", {}, `${field.getAttribute("aria-label")} `, field);
  return element("div", { class: "controls" }, ...fields.filter(Boolean).map(labelled));
}

// Adds a page of items to `list`, and returns the button that adds the next.
function paged(list, items, pageSize, draw) {
  const more = element("button", { class: "more" });
  let shown = 0;
  const addPage = () => {
    list.append(...items.slice(shown, (shown += pageSize)).map(draw));
    more.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
    more.hidden = shown >= items.length;
  };
  more.addEventListener("click", addPage);
  addPage();
  return more;
}

// Its body is drawn when it is first opened.
function entry(heading, drawBody) {
  const made = element("details", { class: "entry" }, element("summary", {}, ...heading));
  made.addEventListener("toggle", () => made.append(...drawBody().filter(Boolean)), { once: true });
  return made;
}

function showEntries(place, items, draw, whenEmpty) {
  const list = element("div");
  const more = paged(list, items, 12, draw);
  if (items.length) list.firstChild.open = true;
  place.replaceChildren(items.length ? list : element("p", { class: "quiet" }, whenEmpty), more);
}

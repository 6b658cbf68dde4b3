// This script brings part of the page up to date by changing only the nodes that differ.
// Whatever stays keeps its focus, its selection and its scroll.
//
// An element with `data-key` is the same as another only if their keys are equal.
// A list, marked by `data-list`, stands still while it is being read. A drawn episode is never touched.

// The server has escaped every value in this HTML, and the page's policy allows no inline script.
function parseHtml(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

function isBeingRead(list) {
  const { top, bottom } = list.getBoundingClientRect();
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && list.contains(selection.anchorNode);
  const isScrolledInto = top < document.querySelector("nav").offsetHeight && bottom > 0;
  return list.matches(":hover, :focus-within") || hasSelection || isScrolledInto;
}

function isSameKind(node, other) {
  return node.nodeName === other.nodeName && node.dataset?.key === other.dataset?.key;
}

function patchAttributes(element, model) {
  // An open explanation belongs to the reader, and not to the server's HTML.
  for (const name of element.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "aria-expanded" && name !== "tabindex") {
      element.removeAttribute(name);
    }
  }
  for (const { name, value } of model.attributes) {
    if (element.getAttribute(name) !== value) {
      element.setAttribute(name, value);
    }
  }
}

// Make the children of `parent` like those of `model`, which is used up. Return whether a change was held back.
function patchChildren(parent, model, { sparesReader }) {
  let isHeldBack = false;
  let current = parent.firstChild;

  for (const wanted of [...model.childNodes]) {
    const match = findMatch(current, wanted);
    if (!match) {
      parent.insertBefore(wanted, current);
      continue;
    }
    removeUntil(current, match);
    current = match.nextSibling;
    isHeldBack = patchNode(match, wanted, sparesReader) || isHeldBack;
  }
  removeUntil(current, null);
  return isHeldBack;
}

// Only a key can identify a node further on. Any other node matches the current one, or none.
function findMatch(current, wanted) {
  let node = current;
  while (node && wanted.dataset?.key !== undefined && !isSameKind(node, wanted)) {
    node = node.nextSibling;
  }
  return node && isSameKind(node, wanted) ? node : null;
}

function removeUntil(first, end) {
  let node = first;
  while (node !== end) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

function patchNode(node, model, sparesReader) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== model.data) {
      node.data = model.data;
    }
    return false;
  }

  const isMenuInUse = sparesReader && node.matches("select:focus");
  if ("episode" in node.dataset || isMenuInUse || node.isEqualNode(model)) {
    return false;
  }
  if (sparesReader && "list" in node.dataset && isBeingRead(node)) {
    return node.textContent !== model.textContent;
  }
  patchAttributes(node, model);
  return patchChildren(node, model, { sparesReader });
}

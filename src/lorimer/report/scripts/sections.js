// This script moves between the page's sections. The address names the section that the reader is in.

// For each section, this holds the control that the reader last used in it, to which Back returns the focus.
const lastControls = new Map();
let currentSection = "";

// Record where the reader is acting, without adding a step for Back to undo.
function noteSectionOf(control) {
  const section = control.closest("section");
  if (section) {
    currentSection = section.id;
    lastControls.set(section.id, control);
    changeAddress({ section: section.id }, { replace: true });
  }
}

function focusSection(id) {
  const section = [...document.querySelectorAll("section")].find((candidate) => candidate.id === id);
  moveFocusTo(section?.querySelector("h2, .lead") ?? document.querySelector("h1"));
}

// Go to a section from a control, and set other fields of the address on the way.
function goToSection(id, control, changes = {}) {
  noteSectionOf(control);
  currentSection = id;
  lastControls.delete(id);
  changeAddress({ ...changes, section: id });
  focusSection(id);
}

// Follow an address that has just been loaded, or that Back or Forward has brought.
function followAddressToSection() {
  const id = readAddress("section");
  if (id === currentSection) {
    return;
  }
  currentSection = id;
  const control = lastControls.get(id);
  if (control?.isConnected) {
    control.focus();
  } else {
    focusSection(id);
  }
}

// These are buttons, because inside Kubeflow's viewer a link to a fragment would load the page around it.
function drawNavigation() {
  for (const section of document.querySelectorAll("section[data-title]")) {
    const button = createElement("button", {}, section.dataset.title);
    button.addEventListener("click", () => goToSection(section.id, button));
    document.querySelector("nav").append(button);
  }
  document.addEventListener("input", (event) => noteSectionOf(event.target), { capture: true });
}

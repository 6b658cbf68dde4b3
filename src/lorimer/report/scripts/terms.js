// This script shows a term's explanation beside it, on a click, a tap, Enter or Space.
// A term is an element of the class "term", usually a button, whose title is the explanation. glossary.py holds the words.

const EXPLANATION_MARGIN_PIXELS = 8;

const explanationBox = createElement("div", { class: "explanation", role: "status" });
let explainedTerm = null;

function createTerm(text, explanation) {
  return createElement("button", { type: "button", class: "term", title: explanation }, text);
}

function hideExplanation() {
  explainedTerm?.removeAttribute("aria-expanded");
  explainedTerm = null;
  explanationBox.replaceChildren();
}

// Show the explanation below its term, or above it where the window has no room below.
function showExplanation(term) {
  explainedTerm = term;
  term.setAttribute("aria-expanded", "true");
  explanationBox.textContent = term.title;
  explanationBox.style.left = "0";

  const { clientWidth, clientHeight } = document.documentElement;
  const { left, top, bottom } = term.getBoundingClientRect();
  const { offsetWidth, offsetHeight } = explanationBox;
  const maxLeft = clientWidth - offsetWidth - EXPLANATION_MARGIN_PIXELS;
  const fitsBelow = bottom + offsetHeight + EXPLANATION_MARGIN_PIXELS <= clientHeight;
  const boxTop = fitsBelow ? bottom : top - offsetHeight - EXPLANATION_MARGIN_PIXELS;
  explanationBox.style.left = `${scrollX + Math.max(Math.min(left, maxLeft), EXPLANATION_MARGIN_PIXELS)}px`;
  explanationBox.style.top = `${scrollY + boxTop}px`;
}

document.body.append(explanationBox);

document.addEventListener("click", (event) => {
  if (event.target === explanationBox) {
    return;
  }
  const term = event.target.closest(".term");
  const wasShown = term === explainedTerm;
  hideExplanation();
  if (term && !wasShown) {
    showExplanation(term);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    hideExplanation();
  }
});

document.addEventListener("focusin", (event) => {
  if (event.target !== explainedTerm) {
    hideExplanation();
  }
});

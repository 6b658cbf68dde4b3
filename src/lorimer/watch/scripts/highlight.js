// This script marks the text that was searched for in an open episode, without changing the episode's elements.

const MAX_HIGHLIGHTS = 500;

// Mark each place at which `query` stands in `container`, and return the first such place.
function highlightMatches(container, query) {
  const pieces = query.split(/\s+/).filter(Boolean);
  const escaped = pieces.map((piece) => piece.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"));
  const pattern = new RegExp(escaped.join("\\s+"), "gi");

  const ranges = [];
  const walker = document.createTreeWalker(container, NodeFilter.SHOW_TEXT);
  while (pieces.length && ranges.length < MAX_HIGHLIGHTS && walker.nextNode()) {
    const node = walker.currentNode;
    const matches = node.parentElement.closest("pre, .alarm") ? [...node.data.matchAll(pattern)] : [];
    for (const match of matches.slice(0, MAX_HIGHLIGHTS)) {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      ranges.push(range);
    }
  }
  CSS.highlights?.set("search", new Highlight(...ranges));
  return ranges[0];
}

// Do as `highlightMatches` does. If no match shows, first open what the episode has folded away.
function revealMatches(container, query) {
  if (query.trim() && !highlightMatches(container, query)) {
    container.querySelectorAll(".expand").forEach((button) => button.click());
  }
  const firstMatch = highlightMatches(container, query);
  if (query.trim() && !firstMatch) {
    container.querySelectorAll(".evidence details:not([open])").forEach((details) => (details.open = true));
  }
  return firstMatch;
}

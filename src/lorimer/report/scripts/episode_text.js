// This script draws text that a model, a tool or a task wrote, so that it can neither hide nor reorder anything.
// A text is a list of pieces, each a string, `{left_out: N}` or `{image: NAME}`, as episode_view.py describes.

// These characters are invisible, or change the direction of others. Joiners stay, since scripts need them.
const HIDDEN_CHARACTERS =
  /((?:[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]|\p{Cs}|[\u{e0000}-\u{e007f}])+)/u;
// A longer text starts with only about this much of each end showing.
const END_CHARACTERS = 700;
const END_LINES = 12;

function spellCharacter(character) {
  const code = character.codePointAt(0).toString(16);
  if (character === "\r") {
    return "\\r";
  }
  return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u{${code}}`;
}

function drawHiddenCharacters(characters) {
  return createElement("span", { class: "control" }, [...characters].map(spellCharacter).join(""));
}

// Return a node that shows a string, with each hidden character spelled out.
function drawText(text) {
  const fragment = document.createDocumentFragment();
  text.split(HIDDEN_CHARACTERS).forEach((part, index) => {
    const isHidden = index % 2 === 1;
    fragment.append(isHidden ? drawHiddenCharacters(part) : part);
  });
  return fragment;
}

function drawPieces(pieces) {
  return pieces.map((piece) => {
    if (typeof piece === "string") {
      return drawText(piece);
    }
    return createElement("span", { class: "left-out" }, `${formatCount(piece.left_out, "character")} left out`);
  });
}

// Join neighbouring pieces of the same kind.
function mergePieces(pieces) {
  const merged = [];
  for (const piece of pieces) {
    const last = merged.at(-1);
    if (typeof piece !== typeof last) {
      merged.push(piece);
    } else if (typeof piece === "string") {
      merged[merged.length - 1] = last + piece;
    } else {
      merged[merged.length - 1] = { left_out: last.left_out + piece.left_out };
    }
  }
  return merged;
}

function takeStart(piece) {
  const characters = typeof piece === "string" ? [...piece.slice(0, END_CHARACTERS + 1)].slice(0, -1) : [];
  return characters.join("").split("\n").slice(0, END_LINES).join("\n");
}

function takeEnd(piece) {
  const characters = typeof piece === "string" ? [...piece.slice(-END_CHARACTERS - 1)].slice(1) : [];
  return characters.join("").split("\n").slice(-END_LINES).join("\n");
}

function isLong(pieces) {
  const text = pieces.filter((piece) => typeof piece === "string").join("");
  return text.length > 3 * END_CHARACTERS || text.split("\n").length > 3 * END_LINES;
}

// Each stretch between images is a block of its own, so no image is hidden in the middle of a long text.
function drawTextWithImages(pieces) {
  const block = createElement("div", { class: "with-images" });
  const stretch = [];
  const endStretch = () => stretch.length && block.append(drawTextBlock(stretch.splice(0)));
  for (const piece of pieces) {
    if (piece.image) {
      endStretch();
      block.append(drawImage(piece.image));
    } else {
      stretch.push(piece);
    }
  }
  endStretch();
  return block;
}

// Draw a text as a block. The middle of a long one is behind a button, and is not drawn until it is asked for.
function drawTextBlock(allPieces) {
  if (allPieces.some((piece) => piece.image)) {
    return drawTextWithImages(allPieces);
  }
  const pieces = mergePieces(allPieces);
  if (!pieces.length) {
    return createElement("pre", { class: "quiet" }, "(empty)");
  }
  if (!isLong(pieces)) {
    return createElement("pre", {}, ...drawPieces(pieces));
  }

  const start = takeStart(pieces[0]);
  const end = takeEnd(pieces.at(-1));
  const length = pieces.reduce((sum, piece) => sum + (piece.length ?? piece.left_out), 0);
  const label = `Show the ${formatCount(length - start.length - end.length, "character")} between`;
  const button = createElement("button", { type: "button", class: "expand" }, label);
  const block = createElement("pre", { tabindex: -1 }, drawText(start), button, drawText(end));
  button.addEventListener("click", () => {
    block.replaceChildren(...drawPieces(pieces));
    block.focus({ preventScroll: true });
  });
  return block;
}

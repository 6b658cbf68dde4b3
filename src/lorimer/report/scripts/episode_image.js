// This script draws an image that a model was sent.
// Each page defines `findImage(name)`, which returns either a `url` or a `problem`.

// An image that is at most this wide is shown at twice its size, with sharp pixels.
const SMALL_IMAGE_WIDTH = 320;
const DAMAGED_IMAGE = "This image is missing or damaged.";

function drawImage(name) {
  const { url, problem, width, height, is_reduced } = findImage(name);
  const caption = createElement("figcaption");
  const figure = createElement("figure", { class: "image" }, caption);
  const describe = (text) => caption.replaceChildren(`${text} Its file is `, createElement("code", {}, `images/${name}`));
  const showProblem = (text) => {
    describe(text);
    figure.classList.add("absent");
    figure.replaceChildren(caption);
  };
  if (problem) {
    showProblem(problem);
    return figure;
  }

  const image = createElement("img", { alt: "An image in this conversation", loading: "lazy" });
  image.addEventListener("error", () => showProblem(DAMAGED_IMAGE));
  image.addEventListener("load", () => {
    const size = `${width ?? image.naturalWidth} × ${height ?? image.naturalHeight} pixels`;
    image.alt = `An image of ${size}`;
    describe(is_reduced ? `This is a reduced copy of ${size}.` : `It has ${size}.`);
    if (!is_reduced && image.naturalWidth <= SMALL_IMAGE_WIDTH) {
      image.width = 2 * image.naturalWidth;
      image.classList.add("pixelated");
    }
  });
  image.src = url;

  const button = createElement("button", { type: "button", title: "Show at full size", "aria-pressed": false }, image);
  button.addEventListener("click", () => (button.ariaPressed = button.ariaPressed === "false"));
  figure.prepend(createElement("div", {}, button));
  return figure;
}

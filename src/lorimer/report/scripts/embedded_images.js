// This script finds an image among the copies that images.py has put into the report.

const imageCopies = JSON.parse(document.querySelector("#image-copies")?.dataset.copies ?? "{}");

function findImage(name) {
  if (!Object.hasOwn(imageCopies, name)) {
    return { problem: "This image is left out, to keep the report small." };
  }
  return imageCopies[name] ?? { problem: DAMAGED_IMAGE };
}

// This script tells episode_image.js where the server has each image.

function findImage(name) {
  return { url: `images/${encodeURIComponent(name)}` };
}

// This script runs last. It builds the navigation bar, and draws each section that the page has.

// These are buttons, because inside Kubeflow's viewer a link to a fragment would load the page around it.
function drawNavigation() {
  for (const section of document.querySelectorAll("section[data-title]")) {
    const button = createElement("button", {}, section.dataset.title);
    button.addEventListener("click", () => section.scrollIntoView());
    document.querySelector("nav").append(button);
  }
}

// Call `draw` with a section's view and its embedded items. Return null if the page has no such section.
async function drawSection(id, draw) {
  const view = document.querySelector(`#${id} .view`);
  if (!view) {
    return null;
  }
  const items = view.dataset.items ? await decodeEmbeddedList(view.dataset.items) : null;
  return draw(view, items);
}

async function drawPage() {
  drawNavigation();
  const showCellEpisodes = await drawSection("episodes", drawEpisodes);
  await drawSection("heat", (view, tasks) => drawHeatMap(view, tasks, showCellEpisodes));
  await drawSection("similarity", drawMapColourMenu);
  await drawSection("curriculum", drawChoices);
  document.body.dataset.ready = "";
}

drawPage();

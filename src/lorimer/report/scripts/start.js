// This script runs last. It builds the navigation bar, and draws each section that the page has.

// Call `draw` with a section's view, its settings and its embedded items, if the page has that section.
async function drawSection(id, draw) {
  const view = document.querySelector(`#${id} .view`);
  if (view) {
    const items = view.dataset.items ? await decodeEmbeddedList(view.dataset.items) : null;
    const explanations = JSON.parse(document.querySelector("main").dataset.explanations);
    draw(view, { ...JSON.parse(view.dataset.settings), explanations }, items);
  }
}

async function drawPage() {
  drawNavigation();
  await drawSection("episodes", drawEpisodeList);
  await drawSection("heat", drawHeatMap);
  await drawSection("similarity", drawMapColourMenu);
  await drawSection("curriculum", drawChoices);
  watchAddress(["section"], followAddressToSection);
  document.body.dataset.ready = "";
}

drawPage();

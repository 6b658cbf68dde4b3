// Buttons, because inside Kubeflow's viewer a link to a fragment would load the page around it.
for (const section of document.querySelectorAll("section[data-title]")) {
  const button = element("button", {}, section.dataset.title);
  button.addEventListener("click", () => section.scrollIntoView());
  document.querySelector("nav").append(button);
}

async function draw(id, drawView, ...others) {
  const view = document.querySelector(`#${id} .view`);
  return view && drawView(view, view.dataset.items && (await unpack(view.dataset.items)), ...others);
}

(async () => {
  await draw("heat", drawHeat, await draw("episodes", drawEpisodes));
  await draw("similarity", drawMapColours);
  await draw("curriculum", drawChoices);
  document.body.dataset.ready = "";
})();

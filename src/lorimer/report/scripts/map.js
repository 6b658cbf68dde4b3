const LEVEL_HUES = ["seen", "unseen", "box1", "box2", "box3", "box0"];

// Colouring by a factor shows whether that is what sets the harnesses apart.
function drawMapColours(view) {
  const section = view.closest("section");
  const spots = [...section.querySelectorAll(".spot:not(.box)")].map((spot) => [spot, spot.className]);
  const legend = section.querySelector(".legend");
  const sides = [...legend.childNodes];
  const factor = menu("colour by", [["", "seen or unseen"], ...JSON.parse(view.dataset.factors)], () => {
    const levelOf = (spot) => spot.title.match(new RegExp(`${factor.value}\\d+`))?.[0] ?? `${factor.value}0`;
    const levels = distinct(spots.map(([spot]) => levelOf(spot))).sort();
    const hueOf = (level) => LEVEL_HUES[levels.indexOf(level) % LEVEL_HUES.length];
    for (const [spot, original] of spots) spot.className = factor.value ? `spot ${hueOf(levelOf(spot))}` : original;
    const keys = levels.map((level) => element("span", {}, element("i", { class: `key ${hueOf(level)}` }), level));
    legend.replaceChildren(...(factor.value ? keys : sides));
  });
  if (spots.length) view.append(controls(factor));
}

// This script colours the similarity map by a factor, which shows whether that factor sets harnesses apart.

const LEVEL_HUES = ["seen", "unseen", "box1", "box2", "box3", "box0"];

// Return a harness's level of a factor, like "T1". A name that leaves the factor out has level 0.
function getLevel(harness, factor) {
  return harness.match(new RegExp(`${factor}\\d+`))?.[0] ?? `${factor}0`;
}

function drawMapColourMenu(view, { factors, levelTitles }) {
  const section = view.closest("section");
  const markers = [...section.querySelectorAll(".marker:not(.box)")];
  const legend = section.querySelector(".legend");
  const originalClasses = markers.map((marker) => marker.className);
  const originalLegend = [...legend.childNodes];

  function restoreColours() {
    markers.forEach((marker, index) => {
      marker.className = originalClasses[index];
    });
    legend.replaceChildren(...originalLegend);
  }

  function colourByFactor(factor) {
    const levels = distinct(markers.map((marker) => getLevel(marker.dataset.harness, factor))).sort();
    const getHue = (level) => LEVEL_HUES[levels.indexOf(level) % LEVEL_HUES.length];
    for (const marker of markers) {
      marker.className = `marker term ${getHue(getLevel(marker.dataset.harness, factor))}`;
    }
    const drawKey = (level) => {
      const key = createElement("i", { class: `key ${getHue(level)}` });
      return createElement("span", {}, key, `${level} ${levelTitles[level] ?? ""}`);
    };
    legend.replaceChildren(...levels.map(drawKey));
  }

  const factorMenu = createAddressMenu("colour by", [["", "seen or unseen"], ...factors], "similarity.colour");
  watchAddress(["similarity.colour"], () => {
    if (factorMenu.value) {
      colourByFactor(factorMenu.value);
    } else {
      restoreColours();
    }
  });
  if (markers.length) {
    view.append(createControls(factorMenu));
  }
}

// This script lets a pointer read one step in all the charts at once, and open that step's episodes.

let pointedColumn = null;

function findColumn(event) {
  const plot = event.target.closest(".curve .plot");
  if (!plot) {
    return null;
  }
  const columns = JSON.parse(plot.closest("[data-titles]").dataset.titles).length;
  const { left, width } = plot.getBoundingClientRect();
  return Math.min(Math.max(Math.floor((columns * (event.clientX - left)) / width), 0), columns - 1);
}

// Show each chart's value at the pointed column, or else its latest.
function showReadings() {
  const charts = document.querySelector("[data-titles]");
  if (!charts) {
    return;
  }
  const titles = JSON.parse(charts.dataset.titles);
  const isPointing = pointedColumn !== null;
  document.body.style.setProperty("--cursor", `${(100 * (pointedColumn + 0.5)) / titles.length}%`);
  document.body.style.setProperty("--cursor-width", isPointing ? "1px" : "0");

  for (const figure of charts.querySelectorAll(".curve")) {
    const reading = figure.querySelector(".reading");
    const readings = JSON.parse(figure.dataset.readings);
    reading.firstChild.data = isPointing ? readings[pointedColumn] || "n/a" : reading.dataset.latest;
    const isLabelled = figure.matches(isPointing ? ".main, :hover" : ".main");
    reading.dataset.step = isLabelled ? titles.at(pointedColumn ?? -1) : "";
  }
}

function pointAt(event) {
  const column = findColumn(event);
  if (column !== pointedColumn) {
    pointedColumn = column;
    showReadings();
  }
}

document.addEventListener("pointermove", pointAt);
document.addEventListener("pointerdown", pointAt);

// A tap only reads a step, since a finger cannot point without touching.
document.addEventListener("click", (event) => {
  const column = findColumn(event);
  if (column !== null && event.pointerType !== "touch") {
    const link = JSON.parse(event.target.closest("[data-links]").dataset.links)[column];
    if (link) {
      location.hash = link;
    }
  }
});

// This script draws the heat map: a row for each task or family of tasks, and a column for each harness.

const CHANGE_OPTION = "change";
// A column is the index of a harness, or this key for the sum over all harnesses.
const ALL_COLUMN = "all";
const MAX_COLUMNS_WITH_FIGURES = 24;
const MIN_COLUMNS_FOR_GROUP_TITLE = 4;
const HEAT_ROWS_PER_PAGE = 24;

// Return the colour for a strength from -1 (orange: failing or falling) to 1 (blue: passing or rising).
function getHeatColour(strength) {
  const hue = strength < 0 ? "#e8862a" : "#4a8af0";
  return `color-mix(in srgb, ${hue} ${Math.round(Math.abs(strength) * 85)}%, #c4c9d0)`;
}

function groupTasksIntoRows(tasks, byFamily) {
  const rows = new Map();
  for (const { task, family, cells } of tasks) {
    const title = byFamily && family ? family : task;
    if (!rows.has(title)) {
      rows.set(title, { title, tasks: [], cells: [] });
    }
    const row = rows.get(title);
    row.tasks.push(task);
    for (const cell of cells) {
      row.cells.push(cell);
    }
  }
  return [...rows.values()];
}

// Return the passes and episodes of one checkpoint, by column.
function countByColumn(cells, checkpoint) {
  const counts = new Map();
  for (const [cellCheckpoint, harness, passes, episodes] of cells) {
    if (cellCheckpoint !== checkpoint) {
      continue;
    }
    for (const column of [harness, ALL_COLUMN]) {
      const sum = counts.get(column) ?? { passes: 0, episodes: 0 };
      counts.set(column, { passes: sum.passes + passes, episodes: sum.episodes + episodes });
    }
  }
  return counts;
}

// Return what each column shows for the pass rate of one checkpoint.
function computeRates(cells, checkpoint) {
  const values = new Map();
  for (const [column, { passes, episodes }] of countByColumn(cells, checkpoint)) {
    const rate = passes / episodes;
    values.set(column, {
      value: rate,
      figure: `${Math.round(rate * 100)}`,
      tooltip: `${passes} of ${episodes} passed`,
      strength: 2 * rate - 1,
    });
  }
  return values;
}

// Return what each column shows for the change from one checkpoint to another.
function computeChanges(cells, firstCheckpoint, lastCheckpoint) {
  const firstCounts = countByColumn(cells, firstCheckpoint);
  const values = new Map();
  for (const [column, after] of countByColumn(cells, lastCheckpoint)) {
    const before = firstCounts.get(column);
    if (!before) {
      continue;
    }
    const change = after.passes / after.episodes - before.passes / before.episodes;
    values.set(column, {
      value: change,
      figure: `${change > 0 ? "+" : ""}${Math.round(change * 100)}`,
      tooltip: `${before.passes} of ${before.episodes}, then ${after.passes} of ${after.episodes} passed`,
      strength: change,
    });
  }
  return values;
}

function drawHeatHeader(groups) {
  const groupRow = createElement("tr", {}, createElement("th", { class: "task" }), createElement("th"));
  const harnessRow = createElement("tr", {}, createElement("th", { class: "task" }), createElement("th", {}, "all"));
  for (const { title, hue, harnesses } of groups) {
    const attributes = { class: `side ${hue}`, colspan: harnesses.length, title };
    groupRow.append(createElement("th", attributes, harnesses.length >= MIN_COLUMNS_FOR_GROUP_TITLE && title));
    for (const harness of harnesses) {
      harnessRow.append(createElement("th", { class: "harness" }, createElement("span", {}, harness)));
    }
  }
  return createElement("thead", {}, groupRow, harnessRow);
}

function drawHeatLegend(showsChange) {
  const ramp = createElement("span", { class: "ramp" });
  ramp.style.background = `linear-gradient(90deg, ${[-1, 0, 1].map(getHeatColour)})`;
  const lowLabel = showsChange ? "−100 points" : "none passed";
  const highLabel = showsChange ? "+100" : "all";
  return createElement("p", { class: "quiet small" }, lowLabel, ramp, highLabel);
}

// Draw the heat map and its filters. `showCellEpisodes` is null if the report holds no transcripts.
function drawHeatMap(view, tasks, showCellEpisodes) {
  const checkpoints = JSON.parse(view.dataset.checkpoints);
  const groups = JSON.parse(view.dataset.groups);
  const harnesses = groups.flatMap((group) => group.harnesses);
  const startIndex = checkpoints.indexOf(view.dataset.start);
  const lastIndex = checkpoints.length - 1;
  const hasFamilies = tasks.some((task) => task.family);

  const checkpointOptions = checkpoints.map((name, index) => [index, name]).reverse();
  checkpointOptions.push([CHANGE_OPTION, `change since ${checkpoints[startIndex]}`]);
  const checkpointMenu = createMenu("checkpoint", checkpointOptions, refresh);
  const rowsMenu = createMenu("rows", ["families", "tasks"], refresh);
  const taskSearch = createSearchBox("task", refresh);
  const container = createElement("div");

  const showsChange = () => checkpointMenu.value === CHANGE_OPTION;
  const getShownCheckpoint = () => (showsChange() ? lastIndex : Number(checkpointMenu.value));

  function computeValues(cells) {
    return showsChange() ? computeChanges(cells, startIndex, lastIndex) : computeRates(cells, getShownCheckpoint());
  }

  function linkToEpisodes(cell, row, harness) {
    function open() {
      const checkpoint = checkpoints[getShownCheckpoint()];
      showCellEpisodes({ checkpoint, harness, title: row.title, tasks: row.tasks });
    }

    cell.tabIndex = 0;
    cell.addEventListener("click", open);
    cell.addEventListener("keydown", (event) => {
      if (event.key === "Enter") {
        open();
      }
    });
  }

  function drawCell(row, column) {
    const shown = row.values.get(column);
    if (!shown) {
      return createElement("td");
    }
    const isSum = column === ALL_COLUMN;
    const hasFigure = isSum || harnesses.length <= MAX_COLUMNS_WITH_FIGURES;
    const title = `${row.title} under ${isSum ? "all harnesses" : harnesses[column]}: ${shown.tooltip}`;
    const cell = createElement("td", { title, class: isSum ? "mean" : "" }, hasFigure && shown.figure);
    cell.style.background = getHeatColour(shown.strength);
    if (!isSum && row.tasks && showCellEpisodes) {
      linkToEpisodes(cell, row, harnesses[column]);
    }
    return cell;
  }

  // Draw one row. The row that sums all tasks is the only one without `tasks`.
  function drawRow(row) {
    const heading = createElement("th", { class: row.tasks ? "task" : "task mean", title: row.title }, row.title);
    const cells = [ALL_COLUMN, ...harnesses.keys()].map((column) => drawCell(row, column));
    return createElement("tr", {}, heading, ...cells);
  }

  function refresh() {
    const matching = tasks.filter(({ task }) => matchesSearch(task, taskSearch));
    const rows = groupTasksIntoRows(matching, hasFamilies && rowsMenu.value === "families");
    for (const row of rows) {
      row.values = computeValues(row.cells);
    }
    // The worst rows come first. No value is above 1, so a row without one goes last.
    const getSortKey = (row) => row.values.get(ALL_COLUMN)?.value ?? 2;
    rows.sort((first, second) => getSortKey(first) - getSortKey(second));

    const sumRow = { title: "all tasks", values: computeValues(matching.flatMap((task) => task.cells)) };
    const body = createElement("tbody", {}, drawRow(sumRow));
    const moreButton = paginate(body, rows, HEAT_ROWS_PER_PAGE, drawRow);
    const table = createElement("table", { class: "heat" }, drawHeatHeader(groups), body);
    const scroller = createElement("div", { class: "scroll" }, table);
    container.replaceChildren(scroller, moreButton, drawHeatLegend(showsChange()));
  }

  view.append(createControls(lastIndex > 0 && checkpointMenu, hasFamilies && rowsMenu, taskSearch), container);
  refresh();
}

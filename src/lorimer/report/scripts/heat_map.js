// This script draws the heat map. It has a row for each task or family of tasks, and a column for each
// harness. Where there is only one harness, it has a column for each checkpoint instead.

const CHANGE_OPTION = "change";
const MIN_COLUMNS_FOR_GROUP_TITLE = 4;
const MAX_ROOMY_COLUMNS = 14;
const HEAT_ROWS_PER_PAGE = 24;
const HEAT_FIELDS = ["heat.checkpoint", "heat.metric", "heat.rows", "heat.family", "heat.search"];

// Return the rows. A row's `filters` are the fields of the address that list its episodes.
function groupTasksIntoRows(tasks, byFamily, sharedFilters) {
  const rows = new Map();
  for (const { task, family, cells } of tasks) {
    const isFamily = byFamily && Boolean(family);
    const title = isFamily ? family : task;
    const key = `${isFamily} ${title}`;
    if (!rows.has(key)) {
      const filters = isFamily ? { ...sharedFilters, "episodes.family": family } : { "episodes.task": task };
      rows.set(key, { title, isFamily, filters, cells: [] });
    }
    for (const cell of cells) {
      rows.get(key).cells.push(cell);
    }
  }
  return [...rows.values()];
}

// Return the columns for one checkpoint, or for the change since the start. The first sums all harnesses.
function listHarnessColumns({ checkpoints, start, harnesses }, choice) {
  const shown =
    choice === CHANGE_OPTION
      ? { checkpoint: checkpoints.length - 1, since: checkpoints.indexOf(start) }
      : { checkpoint: checkpoints.indexOf(choice) };
  const columns = harnesses.map((title, harness) => ({ ...shown, harness, title, place: `under ${title}` }));
  return [{ ...shown, harness: null, title: "all", place: "under all harnesses", isKey: true }, ...columns];
}

function listCheckpointColumns({ checkpoints, start }) {
  const last = checkpoints.length - 1;
  const columns = checkpoints.map((title, checkpoint) => {
    return { checkpoint, harness: null, title, place: `at ${title}`, isKey: checkpoint === last };
  });
  if (last > 0) {
    const since = checkpoints.indexOf(start);
    columns.push({ checkpoint: last, since, harness: null, title: "change", place: `since ${start}` });
  }
  return columns;
}

function drawHeatHeader({ groups, harnesses, explanations }, columns) {
  const titleRow = createElement("tr", {}, createElement("th", { class: "task" }));
  for (const { title, harness } of columns) {
    const isExplained = Object.hasOwn(explanations, title);
    const label = isExplained ? createTerm(title, explanations[title]) : createElement("span", {}, title);
    if (isExplained) {
      label.tabIndex = -1;
    }
    titleRow.append(createElement("th", { scope: "col", class: harness === null ? "" : "harness" }, label));
  }
  if (harnesses.length === 1) {
    return createElement("thead", {}, titleRow);
  }

  const groupRow = createElement("tr", {}, createElement("th", { class: "task" }), createElement("th"));
  for (const { title, hue, size } of groups) {
    const attributes = { class: `side ${hue}`, colspan: size, title };
    groupRow.append(createElement("th", attributes, size >= MIN_COLUMNS_FOR_GROUP_TITLE && title));
  }
  return createElement("thead", {}, groupRow, titleRow);
}

function drawHeatLegend(metric, showsChange) {
  const ramp = createElement("span", { class: "ramp" });
  const colours = [-1, 0, 1].map((strength) => getHeatColour(strength, FEW_EPISODES));
  ramp.style.background = `linear-gradient(90deg, ${colours})`;
  const lowLabel = showsChange ? "fell" : formatMetric(metric.low, metric);
  const highLabel = showsChange ? "rose" : formatMetric(metric.high, metric);
  const unit = showsChange && isPassRate(metric) ? " Changes are in percentage points." : "";
  const counts = isPassRate(metric) && !showsChange ? "1/2 means that one of two passed" : "n is their number";
  const note = `.${unit} A cell with few episodes is paler, and ${counts}.`;
  return createElement("p", { class: "quiet small" }, lowLabel, ramp, highLabel, note);
}

function drawHeatMap(view, settings, tasks) {
  const { checkpoints, harnesses, metrics, start } = settings;
  const families = distinct(tasks.map((task) => task.family).filter(Boolean)).sort();
  const hasHarnessColumns = harnesses.length > 1;

  const checkpointOptions = [...checkpoints].reverse();
  if (checkpoints.length > 1) {
    checkpointOptions.push([CHANGE_OPTION, `change since ${start}`]);
  }
  const checkpointMenu = createAddressMenu("checkpoint", checkpointOptions, "heat.checkpoint");
  const metricMenu = createAddressMenu("show", listMetricOptions(metrics), "heat.metric");
  const rowsMenu = createAddressMenu("rows", ["families", "tasks"], "heat.rows");
  const familyMenu = createAddressMenu("family", [ANY_OPTION, ...families], "heat.family");
  const taskSearch = createAddressSearchBox("task", "heat.search");
  const container = createElement("div");

  function showEpisodes(button, row, column) {
    goToSection("episodes", button, {
      ...NO_EPISODE_FILTERS,
      ...row.filters,
      "episodes.from": checkpoints[column.checkpoint],
      "episodes.harness": column.harness === null ? "" : harnesses[column.harness],
    });
  }

  function drawCell(row, column, shown) {
    if (!shown) {
      return createElement("td");
    }
    const title = `${row.title} ${column.place}: ${shown.description}`;
    const count = shown.needsCount && createElement("small", {}, `n=${shown.count}`);
    const button = createElement("button", { title, tabindex: -1 }, shown.figure, count);
    button.style.background = getHeatColour(shown.strength, shown.count);
    if (document.getElementById("episodes")) {
      button.addEventListener("click", () => showEpisodes(button, row, column));
    }
    return createElement("td", { class: column.isKey ? "mean" : "" }, button);
  }

  // A family's name opens its tasks. A task's name may be cut short, so it shows itself in full.
  function drawRowName(row) {
    if (!row.isFamily) {
      return createElement("button", { class: "term", title: row.title, tabindex: -1 }, row.title);
    }
    const title = `Show the tasks of ${row.title}`;
    const button = createElement("button", { class: "link", title, tabindex: -1 }, row.title);
    button.addEventListener("click", () => {
      noteSectionOf(button);
      changeAddress({ "heat.family": row.title });
      container.querySelector("[tabindex='0']").focus();
    });
    return button;
  }

  function drawRow(row, columns, name = drawRowName(row)) {
    const cells = columns.map((column, index) => drawCell(row, column, row.values[index]));
    return createElement("tr", {}, createElement("th", { class: "task", scope: "row" }, name), ...cells);
  }

  function refresh() {
    const metric = findMetric(metrics, "heat.metric");
    const columns = hasHarnessColumns
      ? listHarnessColumns(settings, checkpointMenu.value)
      : listCheckpointColumns(settings);
    const family = familyMenu.value;
    const matching = tasks.filter((row) => matchesSearch(row.task, taskSearch) && (!family || row.family === family));
    if (!matching.length) {
      container.replaceChildren(createElement("p", { class: "quiet" }, "No task matches."));
      return;
    }

    const filters = { "episodes.family": family, "episodes.search": taskSearch.value };
    const rows = groupTasksIntoRows(matching, rowsMenu.value === "families" && !family, filters);
    const sumTitle = matching.length < tasks.length ? "these tasks" : "all tasks";
    const sumRow = { title: sumTitle, filters, cells: matching.flatMap((task) => task.cells) };
    for (const row of [sumRow, ...rows]) {
      row.values = computeRowValues(row.cells, columns, metric, metrics.indexOf(metric));
    }
    // The worst rows come first, and those without a value last.
    const keyColumn = columns.findIndex((column) => column.isKey);
    const getSortKey = (row) => row.values[keyColumn]?.value ?? Number.MAX_VALUE;
    rows.sort((first, second) => getSortKey(first) - getSortKey(second));

    const body = createElement("tbody", {}, drawRow(sumRow, columns, createElement("strong", {}, sumTitle)));
    const moreButton = paginate(body, rows, HEAT_ROWS_PER_PAGE, (row) => drawRow(row, columns));
    const attributes = { class: columns.length <= MAX_ROOMY_COLUMNS ? "heat roomy" : "heat", "aria-label": "Scores" };
    const table = createElement("table", attributes, drawHeatHeader(settings, columns), body);
    makeGrid(table);
    const legend = drawHeatLegend(metric, hasHarnessColumns && checkpointMenu.value === CHANGE_OPTION);
    container.replaceChildren(createElement("div", { class: "scroll" }, table), moreButton, legend);
  }

  const controls = createControls(
    hasHarnessColumns && checkpoints.length > 1 && checkpointMenu,
    metrics.length > 1 && metricMenu,
    families.length > 0 && rowsMenu,
    families.length > 0 && familyMenu,
    taskSearch,
  );
  view.append(controls, container);
  watchAddress(HEAT_FIELDS, refresh);
}

const CHANGE = "change";
const MOST_COLUMNS_WITH_FIGURES = 24;

// Orange is failing or falling, and blue passing or rising.
function shade(lean) {
  const hue = lean < 0 ? "#e8862a" : "#4a8af0";
  return `color-mix(in srgb, ${hue} ${Math.round(Math.abs(lean) * 85)}%, #c4c9d0)`;
}

function heatRows(tasks, byFamily) {
  const rows = new Map();
  for (const { task, family, cells } of tasks) {
    const title = (byFamily && family) || task;
    if (!rows.has(title)) rows.set(title, { title, tasks: [], cells: [] });
    rows.get(title).tasks.push(task);
    for (const cell of cells) rows.get(title).cells.push(cell);
  }
  return [...rows.values()];
}

// Passes and episodes by harness. The key "all" has their sum.
function tally(cells, checkpoint) {
  const sums = new Map();
  for (const [at, harness, passed, played] of cells) {
    if (at !== checkpoint) continue;
    for (const key of [harness, "all"]) {
      const [passes, episodes] = sums.get(key) ?? [0, 0];
      sums.set(key, [passes + passed, episodes + played]);
    }
  }
  return sums;
}

function drawHeat(view, tasks, showEpisodes) {
  const [checkpoints, panels] = [view.dataset.checkpoints, view.dataset.panels].map((text) => JSON.parse(text));
  const harnesses = panels.flatMap((panel) => panel.harnesses);
  const [start, last] = [checkpoints.indexOf(view.dataset.start), checkpoints.length - 1];
  const choices = checkpoints.map((name, at) => [at, name]).reverse();
  const when = menu("checkpoint", [...choices, [CHANGE, `change since ${checkpoints[start]}`]], show);
  const kind = menu("rows", ["families", "tasks"], show);
  const search = searchBox("task", show);
  const hasFamilies = tasks.some((one) => one.family);
  const place = element("div");
  const shownCheckpoint = () => (when.value === CHANGE ? last : +when.value);

  // A function from a harness, or "all", to what its cell shows.
  function readings(cells) {
    const [now, then] = [tally(cells, shownCheckpoint()), when.value === CHANGE && tally(cells, start)];
    return (key) => {
      if (!now.has(key) || (then && !then.has(key))) return null;
      const [[passed, played], before] = [now.get(key), then && then.get(key)];
      const value = passed / played - (before ? before[0] / before[1] : 0);
      const figure = `${before && value > 0 ? "+" : ""}${Math.round(value * 100)}`;
      const detail = `${before ? `${before.join(" of ")}, then ` : ""}${passed} of ${played} passed`;
      return { value, figure, detail, lean: before ? value : 2 * value - 1 };
    };
  }

  function cell(row, key) {
    const reading = row.read(key);
    if (!reading) return element("td");
    const hasFigure = key === "all" || harnesses.length <= MOST_COLUMNS_WITH_FIGURES;
    const title = `${row.title} under ${harnesses[key] ?? "all harnesses"}: ${reading.detail}`;
    const made = element("td", { title, class: key === "all" ? "mean" : "" }, hasFigure && reading.figure);
    made.style.background = shade(reading.lean);
    if (key !== "all" && row.tasks && showEpisodes) {
      const open = () => showEpisodes(checkpoints[shownCheckpoint()], row.title, row.tasks, harnesses[key]);
      made.tabIndex = 0;
      made.addEventListener("click", open);
      made.addEventListener("keydown", (event) => event.key === "Enter" && open());
    }
    return made;
  }

  function line(row) {
    const heading = element("th", { class: row.tasks ? "task" : "task mean", title: row.title }, row.title);
    return element("tr", {}, heading, ...["all", ...harnesses.keys()].map((key) => cell(row, key)));
  }

  function head() {
    const side = ({ title, hue, harnesses: own }) =>
      element("th", { class: `side ${hue}`, colspan: own.length, title }, own.length > 3 && title);
    const upright = (name) => element("th", { class: "harness" }, element("span", {}, name));
    const corner = () => element("th", { class: "task" });
    const names = element("tr", {}, corner(), element("th", {}, "all"), ...harnesses.map(upright));
    return element("thead", {}, element("tr", {}, corner(), element("th"), ...panels.map(side)), names);
  }

  function key() {
    const ramp = element("span", { class: "ramp" });
    ramp.style.background = `linear-gradient(90deg, ${[-1, 0, 1].map(shade)})`;
    const [low, high] = when.value === CHANGE ? ["−100 points", "+100"] : ["none passed", "all"];
    return element("p", { class: "quiet small" }, low, ramp, high);
  }

  function show() {
    const wanted = tasks.filter((one) => one.task.toLowerCase().includes(search.value.toLowerCase()));
    const rows = heatRows(wanted, hasFamilies && kind.value === "families");
    for (const row of rows) row.read = readings(row.cells);
    rows.sort((one, other) => (one.read("all")?.value ?? 2) - (other.read("all")?.value ?? 2));
    const body = element("tbody", {}, line({ title: "all tasks", read: readings(wanted.flatMap((one) => one.cells)) }));
    const more = paged(body, rows, 24, line);
    place.replaceChildren(element("div", { class: "scroll" }, element("table", { class: "heat" }, head(), body)), more, key());
  }

  view.append(controls(last > 0 && when, hasFamilies && kind, search), place);
  show();
}

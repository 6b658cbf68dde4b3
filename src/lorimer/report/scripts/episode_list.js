// This script lists the sampled episodes, with filters that are kept in the address. episode.js draws each.

const EPISODE_FILTERS = ["from", "harness", "outcome", "family", "search", "task", "score", "min", "max", "order"];
const EPISODE_FIELDS = EPISODE_FILTERS.map((name) => `episodes.${name}`);
const NO_EPISODE_FILTERS = Object.fromEntries(EPISODE_FIELDS.map((field) => [field, ""]));
const ORDER_OPTIONS = [["", "as sampled"], ["lowest", "lowest first"], ["highest", "highest first"]];
// From this width, two transcripts fit side by side.
const WIDE_SCREEN = "(width >= 44rem)";

const OUTCOME_TESTS = {
  passed: (episode) => episode.reward >= 1,
  failed: (episode) => episode.reward < 1,
  caught: (episode) => episode.ending === "caught",
  "reply cut off": (episode) => episode.truncated_replies > 0,
};

// Give the count of some episodes, and their mean of each metric.
function summarizeEpisodes(episodes, metrics) {
  const means = metrics.flatMap((metric) => {
    const values = episodes.map((episode) => readMetric(episode, metric)).filter((value) => value !== undefined);
    const sum = values.reduce((total, value) => total + value, 0);
    if (!values.length) {
      return [];
    }
    return isPassRate(metric) ? `${sum} passed` : `${metric.title} ${formatMetric(sum / values.length, metric)}`;
  });
  return episodes.length ? `${formatCount(episodes.length, "episode")}: ${means.join(" · ")}` : "";
}

function createNumberBox(title, addressKey) {
  return bindToAddress(createElement("input", { type: "number", step: "any", "aria-label": title }), addressKey);
}

function drawEpisodeList(view, { checkpoints, start, sources, harnesses, metrics, explanations }, episodes) {
  const families = distinct(episodes.map((episode) => episode.family).filter(Boolean)).sort();
  const isShaped = !isPassRate(metrics[0]);
  const scores = metrics.filter((metric) => !isPassRate(metric));
  const outcomes = Object.keys(OUTCOME_TESTS).filter((outcome) => {
    return metrics.some(isPassRate) || !["passed", "failed"].includes(outcome);
  });

  // The heat map can ask for any checkpoint, including one whose episodes this file lacks.
  const hasEpisodes = (source) => episodes.some((episode) => episode.source === source);
  const sourceOptions = distinct([...sources.filter(hasEpisodes), ...checkpoints]);
  const sourceMenu = createAddressMenu("from", sourceOptions, "episodes.from");
  const harnessMenu = createAddressMenu("harness", [ANY_OPTION, ...harnesses], "episodes.harness");
  const outcomeMenu = createAddressMenu("outcome", [ANY_OPTION, ...outcomes], "episodes.outcome");
  const familyMenu = createAddressMenu("family", [ANY_OPTION, ...families], "episodes.family");
  const taskSearch = createAddressSearchBox("task", "episodes.search");
  const scoreOptions = scores.map((metric) => [metric.key, metric.part === null ? "reward" : metric.title]);
  const scoreMenu = createAddressMenu("score", scoreOptions, "episodes.score");
  const minBox = createNumberBox("at least", "episodes.min");
  const maxBox = createNumberBox("at most", "episodes.max");
  const orderMenu = createAddressMenu("order", ORDER_OPTIONS, "episodes.order");
  const summary = createElement("p", { class: "quiet small", role: "status" });
  const list = createElement("div");

  // A cell of the heat map selects one task exactly, whereas a search for "task-1" also finds "task-10".
  const exactTaskButton = createElement("button", { class: "chip" });
  exactTaskButton.addEventListener("click", () => {
    changeAddress({ "episodes.task": "" });
    taskSearch.focus();
  });

  const drawName = (name) => (Object.hasOwn(explanations, name) ? createTerm(name, explanations[name]) : name);

  // Find the same attempt at the same task and harness, made by the checkpoint that RL started from.
  function findEpisodeAtStart(episode) {
    if (checkpoints.indexOf(episode.source) <= checkpoints.indexOf(start)) {
      return null;
    }
    const attempts = episodes.filter((other) => other.task === episode.task && other.harness === episode.harness);
    const attemptsFrom = (source) => attempts.filter((other) => other.source === source);
    return attemptsFrom(start)[attemptsFrom(episode.source).indexOf(episode)];
  }

  function drawComparison(earlier) {
    const title = [`For comparison, the same attempt by ${earlier.source} `, drawOutcomeBadge(earlier, isShaped)];
    const comparison = createElement("details", { class: "comparison" }, createElement("summary", {}, ...title));
    comparison.append(drawEpisodeView(earlier, { isShaped }));
    comparison.open = matchMedia(WIDE_SCREEN).matches;
    return comparison;
  }

  // The episode that was opened comes first, because a narrow screen shows only what comes first.
  function drawEntryBody(episode) {
    const origin = ["From ", drawName(episode.source), ", under ", drawName(episode.harness)];
    const opened = createElement("div", { class: "opened" }, createElement("p", {}, ...origin));
    opened.append(drawEpisodeView(episode, { isShaped }));
    const earlier = findEpisodeAtStart(episode);
    return [createElement("div", { class: "pair" }, opened, earlier && drawComparison(earlier))];
  }

  function drawEntry(episode) {
    const parts = scores.filter((metric) => metric.part !== null && readMetric(episode, metric) !== undefined);
    const details = [
      harnesses.length > 1 && `under ${episode.harness}`,
      formatCount(episode.turns, "model call"),
      episode.truncated_replies > 0 && `${episode.truncated_replies} cut off`,
      ...parts.map((metric) => `${metric.title} ${formatMetric(readMetric(episode, metric), metric)}`),
    ];
    const heading = [
      drawOutcomeBadge(episode, isShaped),
      " ",
      createElement("code", {}, episode.task),
      createElement("span", { class: "quiet" }, ` ${details.filter(Boolean).join(" · ")}`),
    ];
    return createEntry(heading, () => drawEntryBody(episode));
  }

  const readScore = (episode) => readMetric(episode, findMetric(scores, "episodes.score") ?? metrics[0]);

  function matchesFilters(episode) {
    const exactTask = readAddress("episodes.task");
    return (
      episode.source === sourceMenu.value &&
      (!harnessMenu.value || episode.harness === harnessMenu.value) &&
      (!outcomeMenu.value || OUTCOME_TESTS[outcomeMenu.value](episode)) &&
      (!readAddress("episodes.family") || episode.family === readAddress("episodes.family")) &&
      (!exactTask || episode.task === exactTask) &&
      matchesSearch(episode.task, taskSearch) &&
      readScore(episode) !== undefined &&
      (!minBox.value || readScore(episode) >= minBox.valueAsNumber) &&
      (!maxBox.value || readScore(episode) <= maxBox.valueAsNumber)
    );
  }

  function refresh() {
    const matching = episodes.filter(matchesFilters);
    const direction = { lowest: 1, highest: -1 }[orderMenu.value] ?? 0;
    matching.sort((first, second) => direction * (readScore(first) - readScore(second)));

    exactTaskButton.textContent = `only ${readAddress("episodes.task")} ×`;
    exactTaskButton.hidden = !readAddress("episodes.task");
    summary.textContent = summarizeEpisodes(matching, metrics);
    showEntries(list, matching, drawEntry, "This file holds no such episode.");
  }

  const controls = createControls(
    sourceOptions.length > 1 && sourceMenu,
    harnesses.length > 1 && harnessMenu,
    outcomeMenu,
    families.length > 0 && familyMenu,
    taskSearch,
  );
  controls.append(exactTaskButton);
  view.append(controls);
  if (scores.length) {
    view.append(createControls(scores.length > 1 && scoreMenu, minBox, maxBox, orderMenu));
  }
  view.append(summary, list);
  watchAddress(EPISODE_FIELDS, refresh);
}

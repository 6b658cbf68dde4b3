// This script lists the sampled episodes, and episode.js draws each one.

function hasOutcome(episode, outcome) {
  if (outcome === "caught") {
    return episode.ending === "caught";
  }
  const hasPassed = episode.reward >= 1;
  return outcome === "passed" ? hasPassed : !hasPassed;
}

// Select a value in a menu, first adding it as an option if the sample has no episode with that value.
function selectOption(menu, value) {
  if (![...menu.options].some((option) => option.value === value)) {
    menu.append(createElement("option", { value }, value));
  }
  menu.value = value;
}

// Draw the list and its filters. Return a function with which the heat map shows the episodes of a cell.
function drawEpisodes(view, episodes) {
  const checkpoints = JSON.parse(view.dataset.checkpoints);
  const startCheckpoint = view.dataset.start;
  const hasEpisodes = (source) => episodes.some((episode) => episode.source === source);
  const sources = JSON.parse(view.dataset.sources).filter(hasEpisodes);
  const harnesses = distinct(episodes.map((episode) => episode.harness)).sort();

  // A cell of the heat map selects exact tasks, until the reader types in the search box.
  let selectedTasks = null;
  const sourceMenu = createMenu("from", sources, refresh);
  const harnessMenu = createMenu("harness", [ANY_OPTION, ...harnesses], refresh);
  const outcomeMenu = createMenu("outcome", [ANY_OPTION, "passed", "failed", "caught"], refresh);
  const taskSearch = createSearchBox("task", () => {
    selectedTasks = null;
    refresh();
  });
  const list = createElement("div");

  // Find the same attempt at the same task and harness, made by the checkpoint that RL started from.
  function findEpisodeAtStart(episode) {
    if (checkpoints.indexOf(episode.source) <= checkpoints.indexOf(startCheckpoint)) {
      return null;
    }
    const attempts = episodes.filter((other) => other.task === episode.task && other.harness === episode.harness);
    const attemptsFrom = (source) => attempts.filter((other) => other.source === source);
    return attemptsFrom(startCheckpoint)[attemptsFrom(episode.source).indexOf(episode)];
  }

  function drawEpisode(episode) {
    const details = ` under ${episode.harness} · ${formatCount(episode.turns, "turn")}`;
    const heading = [
      drawOutcomeBadge(episode),
      " ",
      createElement("code", {}, episode.task),
      createElement("span", { class: "quiet" }, details),
    ];
    return createEntry(heading, () => {
      const sideBySide = [findEpisodeAtStart(episode), episode].filter(Boolean);
      return [createElement("div", { class: "pair" }, ...sideBySide.map((shown) => drawEpisodeView(shown)))];
    });
  }

  function matchesFilters(episode) {
    const matchesHarness = !harnessMenu.value || episode.harness === harnessMenu.value;
    const matchesOutcome = !outcomeMenu.value || hasOutcome(episode, outcomeMenu.value);
    const matchesTask = selectedTasks ? selectedTasks.includes(episode.task) : matchesSearch(episode.task, taskSearch);
    return episode.source === sourceMenu.value && matchesHarness && matchesOutcome && matchesTask;
  }

  function refresh() {
    showEntries(list, episodes.filter(matchesFilters), drawEpisode, "This file holds no such episode.");
  }

  function showCellEpisodes({ checkpoint, harness, title, tasks }) {
    selectOption(sourceMenu, checkpoint);
    selectOption(harnessMenu, harness);
    selectOption(outcomeMenu, "");
    taskSearch.value = title;
    selectedTasks = tasks;
    refresh();
    view.closest("section").scrollIntoView();
  }

  view.append(createControls(sources.length > 1 && sourceMenu, harnessMenu, outcomeMenu, taskSearch), list);
  refresh();
  return showCellEpisodes;
}

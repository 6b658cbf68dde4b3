// This script lists the sampled episodes, each with its transcript and the evidence for its reward.

// A system prompt with more characters than this starts collapsed.
const LONG_PROMPT_CHARACTERS = 600;
const FILE_DIFF_CLASSES = { "+": "added", "-": "removed", "@": "quiet", "[": "quiet" };

function hasOutcome(episode, outcome) {
  if (outcome === "caught") {
    return episode.ending === "caught";
  }
  const hasPassed = episode.reward >= 1;
  return outcome === "passed" ? hasPassed : !hasPassed;
}

function drawOutcomeBadge(episode) {
  if (hasOutcome(episode, "caught")) {
    return createElement("span", { class: "badge failed" }, "caught");
  }
  const outcome = hasOutcome(episode, "passed") ? "passed" : "failed";
  const isBinary = episode.reward === 0 || episode.reward === 1;
  const reward = isBinary ? "" : `, reward ${Number(episode.reward.toFixed(2))}`;
  return createElement("span", { class: `badge ${outcome}` }, outcome + reward);
}

function drawFileDiff(diff) {
  const lines = diff.split("\n").map((line) => {
    const isFileHeading = /^(---|\+\+\+) \//.test(line);
    const className = isFileHeading ? "quiet" : (FILE_DIFF_CLASSES[line[0]] ?? "");
    return createElement("span", { class: className }, line);
  });
  return createElement("pre", { class: "diff" }, ...lines);
}

function drawCollapsed(title, body) {
  return createElement("details", { class: "message" }, createElement("summary", {}, title), body);
}

function drawEvidence(evidence) {
  const container = createElement("div", { class: "evidence" });
  if (evidence.problem) {
    container.append(createElement("p", { class: "alarm" }, `No reward: ${evidence.problem}`));
  }

  const parts = Object.entries(evidence.parts).map(([name, value]) => `${name} ${Number(value.toFixed(3))}`);
  if (parts.length) {
    container.append(createElement("p", { class: "small" }, `Parts of the reward: ${parts.join(", ")}`));
  }

  if (evidence.diff) {
    container.append(drawCollapsed("what the agent changed", drawFileDiff(evidence.diff)));
  } else {
    container.append(createElement("p", { class: "quiet small" }, "No change to a file was seen."));
  }

  const tests = evidence.tests.map(([name, result]) => `${result.padEnd(8)}${name}`);
  if (evidence.tests_left_out) {
    tests.push(`and ${formatCount(evidence.tests_left_out, "more test")}`);
  }
  if (tests.length) {
    container.append(drawCollapsed("each test's result", createElement("pre", {}, tests.join("\n"))));
  }

  if (evidence.output) {
    container.append(drawCollapsed("the end of the tests' output", createElement("pre", {}, evidence.output)));
  }
  return container;
}

// Draw one message. The role "gap" stands for messages that were left out, and has no title.
function drawMessage(role, text, turn) {
  const title = { assistant: `model, turn ${turn}`, gap: "" }[role] ?? role;
  const attributes = { class: `message ${role}` };
  const body = createElement("pre", {}, text || "(empty)");
  if (role === "system" && text.length > LONG_PROMPT_CHARACTERS) {
    return createElement("details", attributes, createElement("summary", {}, title), body);
  }
  return createElement("div", attributes, createElement("small", {}, title), body);
}

function drawTranscript(episode) {
  const tokens = `${formatCount(episode.input_tokens, "token")} in, ${episode.output_tokens} out`;
  const details = createElement("small", {}, ` ${episode.ending} · ${tokens}`);
  const heading = createElement("h4", {}, `${episode.source} `, drawOutcomeBadge(episode), details);
  const transcript = createElement("div", {}, heading);

  let turn = 0;
  for (const [role, text] of episode.messages) {
    if (role === "assistant") {
      turn += 1;
    }
    transcript.append(drawMessage(role, text, turn));
  }
  if (episode.evidence) {
    transcript.append(drawEvidence(episode.evidence));
  }
  return transcript;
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
      return [createElement("div", { class: "pair" }, ...sideBySide.map(drawTranscript))];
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

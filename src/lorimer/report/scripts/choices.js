// This script lists the curriculum's choices, each with its reason and the diff of its rewrite.

const TASK_DIFF_CLASSES = { "+": "added", "-": "removed", "=": "file", "@": "quiet", "…": "quiet" };
const FILE_HEADING_PREFIX = "=== ";
const FATE_CLASSES = { rewritten: "passed", rejected: "failed" };

function drawTaskDiff(diff) {
  const lines = diff.split("\n").map((line) => {
    const text = line[0] === "=" ? line.slice(FILE_HEADING_PREFIX.length) : line;
    return createElement("span", { class: TASK_DIFF_CLASSES[line[0]] ?? "" }, text);
  });
  return createElement("pre", { class: "diff" }, ...lines);
}

// Return what became of the task. Only a choice that led to an attempt at a rewrite has `failures`.
function getFate(choice) {
  if (choice.failures) {
    return choice.child ? "rewritten" : "rejected";
  }
  return choice.action === "retire" ? "retired" : "kept";
}

function drawChoiceBody(choice) {
  const rejections = (choice.failures ?? []).map((failure, index) =>
    createElement("p", { class: "alarm" }, `Attempt ${index + 1} was rejected: ${failure}`),
  );
  const technique = `, written by the technique "${choice.technique}".`;
  return [
    choice.reason && createElement("p", {}, `Why: ${choice.reason}.`),
    ...rejections,
    choice.child && createElement("p", {}, "It became ", createElement("code", {}, choice.child), technique),
    choice.diff && drawTaskDiff(choice.diff),
  ];
}

// Give a task's score with the number of episodes behind it. Older episodes count for less than one.
function describeTaskScore(mean, episodes, metric) {
  if (mean === null) {
    return "not measured";
  }
  return `${formatMetric(mean, metric)} in ${formatCount(Number(episodes.toFixed(1)), "episode")}`;
}

function drawChoice(choice, { metric, actionTitles }) {
  const fate = getFate(choice);
  const action = choice.direction ? `${actionTitles[`${choice.action} ${choice.direction}`]} · ` : "";
  const before = describeTaskScore(choice.before, choice.episodes_before, metric);
  const after = choice.child ? ` → ${describeTaskScore(choice.measured, choice.episodes_after, metric)}` : "";
  const details = ` round ${choice.round} · ${action}${before}${after}`;
  const heading = [
    createElement("span", { class: `badge ${FATE_CLASSES[fate] ?? ""}` }, fate),
    " ",
    createElement("code", {}, choice.task),
    createElement("span", { class: "quiet" }, details),
  ];
  return createEntry(heading, () => drawChoiceBody(choice));
}

function drawChoices(view, settings, choices) {
  const rounds = distinct(choices.map((choice) => choice.round)).sort((first, second) => first - second);
  const roundMenu = createAddressMenu("round", [ANY_OPTION, ...rounds], "curriculum.round");
  const fateMenu = createAddressMenu("fate", [ANY_OPTION, ...distinct(choices.map(getFate))], "curriculum.fate");
  const taskSearch = createAddressSearchBox("task", "curriculum.search");
  const list = createElement("div");

  function matchesFilters(choice) {
    const matchesRound = !roundMenu.value || choice.round === Number(roundMenu.value);
    const matchesFate = !fateMenu.value || getFate(choice) === fateMenu.value;
    return matchesRound && matchesFate && matchesSearch(choice.task, taskSearch);
  }

  function refresh() {
    const drawEntry = (choice) => drawChoice(choice, settings);
    showEntries(list, choices.filter(matchesFilters), drawEntry, "There is no such choice.");
  }

  view.append(createControls(rounds.length > 1 && roundMenu, fateMenu, taskSearch), list);
  watchAddress(["curriculum.round", "curriculum.fate", "curriculum.search"], refresh);
}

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
  return [
    choice.reason && createElement("p", {}, `Why: ${choice.reason}.`),
    ...rejections,
    choice.child &&
      createElement("p", {}, "It became ", createElement("code", {}, choice.child), ` (${choice.technique}).`),
    choice.diff && drawTaskDiff(choice.diff),
  ];
}

function drawChoice(choice) {
  const fate = getFate(choice);
  const action = choice.direction ? `${choice.action} ${choice.direction.replace("_", " ")} · ` : "";
  const measured = choice.child ? ` → ${formatPercent(choice.measured)}` : "";
  const details = ` round ${choice.round} · ${action}${formatPercent(choice.before)}${measured}`;
  const heading = [
    createElement("span", { class: `badge ${FATE_CLASSES[fate] ?? ""}` }, fate),
    " ",
    createElement("code", {}, choice.task),
    createElement("span", { class: "quiet" }, details),
  ];
  return createEntry(heading, () => drawChoiceBody(choice));
}

function drawChoices(view, choices) {
  const rounds = distinct(choices.map((choice) => choice.round)).sort((first, second) => first - second);
  const roundMenu = createMenu("round", [ANY_OPTION, ...rounds], refresh);
  const fateMenu = createMenu("fate", [ANY_OPTION, ...distinct(choices.map(getFate))], refresh);
  const taskSearch = createSearchBox("task", refresh);
  const list = createElement("div");

  function matchesFilters(choice) {
    const matchesRound = !roundMenu.value || choice.round === Number(roundMenu.value);
    const matchesFate = !fateMenu.value || getFate(choice) === fateMenu.value;
    return matchesRound && matchesFate && matchesSearch(choice.task, taskSearch);
  }

  function refresh() {
    showEntries(list, choices.filter(matchesFilters), drawChoice, "There is no such choice.");
  }

  view.append(createControls(rounds.length > 1 && roundMenu, fateMenu, taskSearch), list);
  refresh();
}

function diffLines(text) {
  const kinds = { "+": "added", "-": "removed", "=": "file", "@": "quiet", "…": "quiet" };
  const line = (one) => element("span", { class: kinds[one[0]] ?? "" }, one[0] === "=" ? one.slice(4) : one);
  return element("pre", { class: "diff" }, ...text.split("\n").map(line));
}

function fateOf(choice) {
  if (choice.failures) return choice.child ? "rewritten" : "rejected";
  return choice.action === "retire" ? "retired" : "kept";
}

function drawChoice(choice) {
  const fate = fateOf(choice);
  const badge = element("span", { class: `badge ${{ rewritten: "passed", rejected: "failed" }[fate] ?? ""}` }, fate);
  const action = choice.direction ? `${choice.action} ${choice.direction.replace("_", " ")} · ` : "";
  const rates = percent(choice.before) + (choice.child ? ` → ${percent(choice.measured)}` : "");
  const about = element("span", { class: "quiet" }, ` round ${choice.round} · ${action}${rates}`);
  return entry([badge, " ", element("code", {}, choice.task), about], () => [
    choice.reason && element("p", {}, `Why: ${choice.reason}.`),
    ...(choice.failures ?? []).map((text, at) => element("p", { class: "alarm" }, `Attempt ${at + 1} was rejected: ${text}`)),
    choice.child && element("p", {}, "It became ", element("code", {}, choice.child), ` (${choice.technique}).`),
    choice.diff && diffLines(choice.diff),
  ]);
}

function drawChoices(view, choices) {
  const numbers = distinct(choices.map((one) => one.round)).sort((one, other) => one - other);
  const round = menu("round", [["", "any"], ...numbers], show);
  const fate = menu("fate", [["", "any"], ...distinct(choices.map(fateOf))], show);
  const task = searchBox("task", show);
  const list = element("div");

  function show() {
    const wanted = choices.filter(
      (one) =>
        (!round.value || one.round === +round.value) &&
        (!fate.value || fateOf(one) === fate.value) &&
        one.task.toLowerCase().includes(task.value.toLowerCase()),
    );
    showEntries(list, wanted, drawChoice, "There is no such choice.");
  }

  view.append(controls(numbers.length > 1 && round, fate, task), list);
  show();
}

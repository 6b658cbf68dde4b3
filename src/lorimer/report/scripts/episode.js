// This script draws one episode from the data of episode_view.py: why it got its reward, and its conversation.
// It needs common.js, episode_text.js and episode_image.js, and its style is in episode.css.

const ENDING_EXPLANATIONS = new Map([
  ["out of turns", "The agent used all of its turns, which episode.max_turns sets."],
  ["out of calls", "The agent used all of its model calls, which episode.max_calls or episode.max_turns sets."],
  ["out of tokens", "The agent used all of its tokens, which episode.max_tokens sets."],
  ["out of time", "The agent used all of its time, which episode.max_seconds or the task sets."],
  ["context full", "The next prompt left no room for a reply in the context, which episode.context_tokens sets."],
]);
const FILE_DIFF_CLASSES = { "+": "added", "-": "removed", "@": "quiet", "[": "quiet" };

function formatReward(value) {
  const rounded = Math.abs(value) < 1 ? value.toPrecision(3) : value.toFixed(2);
  return String(Number(rounded));
}

// Under a shaped reward, 0 and 1 are numbers like any other, so they are not called failed and passed.
function drawOutcomeBadge(episode, isShaped = false) {
  if (episode.ending === "caught") {
    return createElement("span", { class: "badge failed" }, "caught");
  }
  if (isShaped || (episode.reward !== 0 && episode.reward !== 1)) {
    return createElement("span", { class: "badge" }, `reward ${formatReward(episode.reward)}`);
  }
  const outcome = episode.reward === 1 ? "passed" : "failed";
  return createElement("span", { class: `badge ${outcome}` }, outcome);
}

// Draw a closed disclosure, whose body is not drawn until it is first opened.
function drawCollapsed(className, title, drawBody) {
  const details = createElement("details", { class: className }, createElement("summary", {}, drawText(title)));
  details.addEventListener("toggle", () => details.append(...drawBody().filter(Boolean)), { once: true });
  return details;
}

function drawLabelled(label, pieces) {
  return createElement("div", {}, createElement("small", {}, drawText(label)), drawTextBlock(pieces));
}

function drawNote(text) {
  return createElement("p", { class: "quiet small" }, text);
}

// The reward and its evidence.

function drawScoreTable(sources) {
  const isWeighted = sources.length > 1;
  const totalWeight = sources.reduce((sum, source) => sum + source.weight, 0);
  const drawRow = (className, name, numbers) => {
    const cells = numbers.slice(0, isWeighted ? 3 : 1).map((text) => createElement("td", { class: "numeric" }, text));
    return createElement("tr", { class: className }, createElement("th", { scope: "row" }, drawText(name)), ...cells);
  };

  const titles = (isWeighted ? ["score", "weight", "adds"] : ["score"]).map((title) =>
    createElement("th", { scope: "col", class: "numeric" }, title),
  );
  const rows = [createElement("tr", {}, createElement("th", { scope: "col" }, "source"), ...titles)];
  for (const { name, value, weight, parts } of sources) {
    rows.push(drawRow("source", name, [value, weight, (value * weight) / totalWeight].map(formatReward)));
    rows.push(...parts.map(([part, partValue]) => drawRow("part", part, [formatReward(partValue), "", ""])));
  }
  if (isWeighted) {
    const reward = sources.reduce((sum, source) => sum + source.value * source.weight, 0) / totalWeight;
    rows.push(drawRow("total", "weighted mean", ["", "", formatReward(reward)]));
  }
  return createElement("table", { class: "scores" }, ...rows);
}

function drawScores(episode) {
  const { sources, test_parts } = episode.evidence;
  if (!sources.length) {
    const tests = { name: "tests", value: episode.reward, weight: 1, parts: test_parts };
    return test_parts.length ? [drawScoreTable([tests])] : [];
  }
  const explained = sources.filter((source) => source.explanation.length);
  return [
    drawScoreTable(sources),
    ...explained.map((source) => drawLabelled(`the ${source.name} says`, source.explanation)),
  ];
}

function drawAnswers({ final_answer, task_fields }) {
  const drawn = [];
  if (final_answer?.length) {
    drawn.push(drawLabelled("the agent's final answer", final_answer));
  } else if (final_answer) {
    drawn.push(drawNote("The agent gave no final answer."));
  }
  if (task_fields.length) {
    const drawFields = () => task_fields.map(([name, value]) => drawLabelled(name, value));
    const fields = drawCollapsed("task-fields", "the task's fields", drawFields);
    fields.open = true;
    drawn.push(fields);
  }
  return drawn;
}

function drawTests({ tests, tests_left_out, output }, hasFailed) {
  const drawn = [];
  if (tests.length) {
    const lines = tests.map(([name, result]) => `${result.padEnd(8)}${name}`);
    const failed = tests.filter(([, result]) => result === "failed").length;
    let title = `each test's result: ${failed} of ${tests.length} failed`;
    if (tests_left_out) {
      title += `, and ${formatCount(tests_left_out, "more test")} not listed`;
    }
    drawn.push(drawCollapsed("tests", title, () => [drawTextBlock([lines.join("\n")])]));
  }
  if (output.length) {
    drawn.push(drawCollapsed("output", "the end of the tests' output", () => [drawTextBlock(output)]));
  }
  if (hasFailed && drawn.length) {
    drawn.at(-1).open = true;
  }
  return drawn;
}

function drawFileDiff(pieces) {
  const drawLine = (line) => {
    const isFileHeading = /^(---|\+\+\+) \//.test(line);
    const className = isFileHeading ? "quiet" : (FILE_DIFF_CLASSES[line[0]] ?? "");
    return createElement("span", { class: className }, drawText(line || "\n"));
  };
  const lines = pieces.flatMap((piece) => (piece.left_out ? drawPieces([piece]) : piece.split("\n").map(drawLine)));
  const diff = createElement("pre", { class: "diff", tabindex: 0 });
  lines.forEach((line) => diff.append(line));
  return diff;
}

function drawEvidence(episode) {
  const evidence = episode.evidence;
  if (!evidence) {
    return [drawNote("This run stored no evidence for its rewards.")];
  }
  const isCaught = episode.ending === "caught";
  const wasTested = evidence.sources.some((source) => source.name === "tests") || !evidence.sources.length;
  const outcome = isCaught ? `Caught, and scored ${formatReward(episode.reward)}` : "The tests gave no reward";
  const problem = `${outcome}: ${evidence.problem}`;
  const isTestsVerdictAlone = !evidence.sources.length && !evidence.problem;
  const wereTestsSilent = !evidence.output.length && !evidence.tests.length;
  const silence = wereTestsSilent ? ", and printed nothing" : "";
  const verdict = `The task's tests gave it ${formatReward(episode.reward)}${silence}.`;
  const testsScore = evidence.sources.find((source) => source.name === "tests")?.value ?? episode.reward;

  const drawn = [
    evidence.problem && createElement("p", { class: "alarm" }, drawText(problem)),
    isTestsVerdictAlone && createElement("p", {}, verdict),
    evidence.harness_output.length && drawLabelled("the crashed harness's last output", evidence.harness_output),
    ...drawScores(episode),
    ...drawAnswers(evidence),
    ...drawTests(evidence, testsScore < 1),
  ];
  if (evidence.diff.length) {
    drawn.push(drawCollapsed("changes", "what the agent changed", () => [drawFileDiff(evidence.diff)]));
    drawn.at(-1).open = isCaught || (wasTested && wereTestsSilent && testsScore < 1);
  } else if (wasTested) {
    drawn.push(drawNote("No change to a file was seen."));
  }
  return drawn.filter(Boolean);
}

// Draw a button for each of the first replies that were cut off, which moves to the place of the cut.
function drawCutLinks(conversation) {
  const cuts = [...conversation.querySelectorAll(".cut")];
  if (!cuts.length) {
    return null;
  }
  const buttons = cuts.slice(0, 5).map((cut) => {
    const button = createElement("button", { type: "button" }, `reply ${cut.dataset.reply}`);
    button.addEventListener("click", () => {
      cut.focus({ preventScroll: true });
      cut.scrollIntoView({ block: "center" });
    });
    return button;
  });
  const others = cuts.length > buttons.length && `and ${cuts.length - buttons.length} more`;
  return createElement("p", { class: "cut-links" }, "Cut off by a limit on tokens: ", ...buttons, others);
}

// The conversation and its prompts.

function drawToolDefinitions(tools) {
  if (!tools.length) {
    return drawNote("The request defined no tools.");
  }
  const drawTool = ({ name, description, parameters }) =>
    drawCollapsed("tool-definition", name, () => [
      drawLabelled("description", description),
      drawLabelled("parameters", parameters),
    ]);
  return drawCollapsed("tools", `${formatCount(tools.length, "tool")} offered`, () => tools.map(drawTool));
}

// Return the pieces of a call's whole prompt, which starts with that of the call that it continues.
function collectPrompt(prompts, index) {
  const backwards = [];
  for (let call = prompts.calls[index]; call; call = prompts.calls[call.parent]) {
    backwards.push(call.pieces.map((number) => prompts.pieces[number]));
  }
  return backwards.reverse().flat(2);
}

function drawExactTexts(reply, prompts) {
  const call = prompts?.calls[reply.call];
  const hasPrompt = Boolean(call?.pieces.length);
  if (!hasPrompt && !reply.written.length) {
    return null;
  }
  const title = hasPrompt
    ? `the prompt as the model saw it, ${formatCount(call.prompt_tokens, "token")}`
    : "the reply as the model wrote it";
  return drawCollapsed("exact", title, () => [
    hasPrompt && drawTextBlock(collectPrompt(prompts, reply.call)),
    reply.written.length && drawLabelled("the reply as the model wrote it", reply.written),
  ]);
}

// Say so if a call does not simply continue the one before, because then it did not see all that stands above.
function drawBranchNote(reply, episode) {
  const call = episode.prompts?.calls[reply.call];
  if (!call || reply.call === 0 || call.parent === reply.call - 1) {
    return null;
  }
  const parent = episode.messages.find((message) => call.parent !== null && message.call === call.parent);
  const origin = parent ? `It continues from reply ${parent.number}` : "Its history was rewritten or begun anew";
  const text = `This reply starts a new branch. ${origin}, so the model may not have seen all that stands above.`;
  return createElement("p", { class: "branch" }, text);
}

// Return the tools of a call, unless they are those of the call before.
function findNewTools(reply, prompts) {
  const call = prompts?.calls[reply.call];
  const isNew = call && reply.call > 0 && call.tool_list !== prompts.calls[reply.call - 1].tool_list;
  return isNew ? prompts.tool_lists[call.tool_list] : null;
}

function drawToolCall({ name, arguments: values }) {
  const heading = createElement("p", {}, "calls ", createElement("code", {}, drawText(name)));
  return createElement("div", { class: "tool-call" }, heading, ...values.map((value) => drawLabelled(...value)));
}

function drawReply(reply, episode) {
  const call = episode.prompts?.calls[reply.call];
  const facts = [`model, reply ${reply.number}`];
  if (call && call.purpose !== "act") {
    facts.push(`a ${call.purpose}, which is not a turn`);
  }
  if (reply.is_side) {
    facts.push("a side call, as for a title or a sub-agent");
  }
  if (call?.reply_tokens) {
    facts.push(formatCount(call.reply_tokens, "token"));
  }
  if (episode.prompts && !call) {
    facts.push("put in by the harness, not sampled");
  }

  const newTools = findNewTools(reply, episode.prompts);
  const hasOnlyText = !reply.reasoning.length && !reply.tool_calls.length;
  return createElement(
    "div",
    { class: "message assistant" },
    drawBranchNote(reply, episode),
    newTools && drawToolDefinitions(newTools),
    createElement("small", {}, facts.join(" · ")),
    reply.reasoning.length > 0 && drawLabelled("reasoning", reply.reasoning),
    (reply.text.length > 0 || hasOnlyText) && drawTextBlock(reply.text.length ? reply.text : reply.written),
    ...reply.tool_calls.map(drawToolCall),
    reply.tool_calls_left_out > 0 && drawNote(`It made ${formatCount(reply.tool_calls_left_out, "more call")}.`),
    reply.cut !== "" && createElement("p", { class: "cut", tabindex: -1, "data-reply": reply.number }, reply.cut),
    drawExactTexts(reply, episode.prompts),
  );
}

function drawMessage(message, episode) {
  if (message.role === "assistant") {
    return drawReply(message, episode);
  }
  if (message.role === "gap") {
    return createElement("p", { class: "left-out" }, `${formatCount(message.count, "message")} left out`);
  }
  const title = message.tool ? `result of ${message.tool}` : message.role;
  const element = drawLabelled(title, message.text);
  element.classList.add("message", message.role);
  return element;
}

function describeMissingPrompts(episode) {
  if (!episode.prompts) {
    const branches = episode.branches > 1 ? " Its history branched, so some replies saw only part of it." : "";
    return `This episode was stored without its tools and rendered prompts, by an earlier Lorimer.${branches}`;
  }
  if (episode.prompts.calls.length && !episode.prompts.pieces.length) {
    return "An external model applies its own chat template, so only the messages and tools sent to it are known.";
  }
  return null;
}

function describeUnseenImages(episode) {
  return `The model could not see ${formatCount(episode.unseen_images, "image")} here, and got only a note instead.`;
}

function drawConversation(episode) {
  const missing = describeMissingPrompts(episode);
  const firstCall = episode.prompts?.calls[0];
  return createElement(
    "div",
    { class: "conversation" },
    createElement("h5", {}, "Conversation"),
    missing && drawNote(missing),
    episode.unseen_images > 0 && createElement("p", { class: "notice" }, describeUnseenImages(episode)),
    firstCall && drawToolDefinitions(episode.prompts.tool_lists[firstCall.tool_list]),
    ...episode.messages.map((message) => drawMessage(message, episode)),
  );
}

// Draw an episode. `title` says where it is from, and `isShaped` is as in drawOutcomeBadge.
function drawEpisodeView(episode, { title = episode.source ?? "", isShaped = false } = {}) {
  const tokens = `${formatCount(episode.input_tokens, "token")} in, ${episode.output_tokens.toLocaleString("en")} out`;
  const facts = createElement("small", {}, ` ${episode.ending} · ${tokens}`);
  const conversation = drawConversation(episode);
  const ending = ENDING_EXPLANATIONS.get(episode.ending);
  const evidence = createElement(
    "div",
    { class: "evidence" },
    createElement("h5", {}, "Why it got this reward"),
    ending && createElement("p", {}, ending),
    drawCutLinks(conversation),
    ...drawEvidence(episode),
  );
  const heading = createElement("h4", {}, `${title} `, drawOutcomeBadge(episode, isShaped), facts);
  return createElement("div", { class: "episode-view" }, heading, evidence, conversation);
}

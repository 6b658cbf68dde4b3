"""This module finds the faults of a recipe, for `lorimer harness check`.

The harness runs one episode of `CHECK_TASK`, in which `ScriptedModel` stands in for the model. `diagnose`
then reads the episode, and the requests that the harness made.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from os.path import commonprefix

from lorimer.core.records import Record
from lorimer.core.records.calls import count_branches, count_prompt_tokens
from lorimer.core.records.episodes import Episode
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, find_tool
from lorimer.harness.recipes.recipe import Recipe

CHECK_TASK = {
    "task.toml": "",
    "instruction.md": "Create the files one and two.\n",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\n",
    "tests/test.sh": "#!/bin/bash\n[ -f one -a -f two ]; echo $((! $?)) > /logs/verifier/reward.txt\n",
}
_SOLUTION = ("touch /app/one", "touch /app/two")
_SHELL_NAME = re.compile(r"bash|shell|terminal", re.I)
_EXECUTOR_NAME = re.compile(r"exec|command|run", re.I)
_COMMAND_PARAMETER = re.compile(r"command|cmd", re.I)
_TOOL_SEARCH_NAME = re.compile(r"tool_?search", re.I)
_DOWNLOAD_COMMAND = re.compile(r"\b(npx|uvx|bunx|pnpx|npm +(?:i|install|ci)|pip3? +install)\b")
_PINNED_PACKAGE = re.compile(r".@\d|==|#|@ ")
_PINNED_IMAGE = re.compile(r"@|:(?!latest$)[^/]+$")
_EXCERPT_CHARACTERS = 40


class Diagnosis(Record):
    """A diagnosis is the result of `lorimer harness check`, and its fields are that command's JSON."""

    harness: str
    version: str
    profile: str
    ok: bool
    dialects: list[str]
    """The APIs through which the harness called the model."""
    prompt_tokens: int | None
    """The length of the harness's first prompt that offers tools, or else of its very first."""
    tools: list[str]
    calls: int
    branches: int
    solved: bool
    problems: list[str]
    """What must be fixed before the recipe can be trained in."""
    advice: list[str]
    """What could be better. Advice does not fail the check."""


@dataclass
class ScriptedModel:
    """This stand-in for a model solves the task through the harness's shell tool, and then says Done.

    It keeps each request that it gets, and the tool that it used.
    """

    recipe: Recipe
    requests: list[Request] = field(default_factory=list)
    shell: Tool | None = None
    _commands_sent: int = 0

    async def __call__(self, request: Request) -> Message:
        self.requests.append(request)
        commands = list(_SOLUTION)
        if self.recipe.finish_command:
            commands.append(self.recipe.finish_command)
        command = commands[self._commands_sent] if self._commands_sent < len(commands) else None
        replies = self.recipe.text_replies
        if replies:
            self._commands_sent += 1
            return Message("assistant", replies.write_command(command) if command else replies.finish)

        shell = self._find_shell(request)
        if shell is None or command is None:
            return Message("assistant", "Done")

        call = ToolCall(shell.name, {_get_first_parameter(shell): command})
        self.shell = shell
        self._commands_sent += 1
        return Message("assistant", "", (call,))

    @property
    def has_tried_task(self) -> bool:
        return self._commands_sent > 0

    @property
    def requests_with_tools(self) -> list[Request]:
        return [request for request in self.requests if request.tools]

    @property
    def tool_names(self) -> list[str]:
        """The names of all the tools that it was offered."""
        return list(dict.fromkeys(tool.name for request in self.requests for tool in request.tools))

    def _find_shell(self, request: Request) -> Tool | None:
        tools = [tool for tool in request.tools if tool.properties]
        declared = find_tool(self.recipe.shell_tool or "", tools)
        return declared or next(filter(_looks_like_a_shell, tools), None)


def _looks_like_a_shell(tool: Tool) -> bool:
    """Guess whether a tool runs commands.

    A name such as execute_sql is not enough, because no other kind of tool should be called on a guess.
    """
    if _SHELL_NAME.search(tool.name):
        return True
    return bool(_EXECUTOR_NAME.search(tool.name) and _COMMAND_PARAMETER.search(_get_first_parameter(tool)))


def _get_first_parameter(tool: Tool) -> str:
    return next(iter(tool.required or tool.properties))


def diagnose(
    name: str, profile: str, model: ScriptedModel, episode: Episode | str, context_tokens: int | None
) -> Diagnosis:
    """Return what a scripted episode shows about its recipe. If it failed, `episode` is the reason."""
    if isinstance(episode, str):
        calls = []
        problems = [episode]
    else:
        calls = episode.calls
        problems = list(_find_episode_problems(model, episode))

    download = _DOWNLOAD_COMMAND.search(model.recipe.command)
    if download:
        problems.append(
            f"its command runs {download[0]}, but an episode downloads nothing; move that to [install]"
        )
    prompt_tokens = _measure_first_prompt(model, count_prompt_tokens(calls))
    if context_tokens and prompt_tokens and prompt_tokens >= context_tokens:
        problems.append(
            f"its prompt does not fit in {context_tokens:,} tokens; "
            "raise episode.context_tokens, or give it a smaller profile"
        )

    return Diagnosis(
        harness=name,
        version=model.recipe.full_version,
        profile=profile,
        ok=not problems,
        dialects=list(dict.fromkeys(request.api for request in model.requests)),
        prompt_tokens=prompt_tokens,
        tools=model.tool_names,
        calls=len(calls),
        branches=count_branches(calls),
        solved=isinstance(episode, Episode) and episode.passed,
        problems=problems,
        advice=list(_give_advice(model)),
    )


def _measure_first_prompt(model: ScriptedModel, prompt_lengths: Sequence[int]) -> int | None:
    """Return the length of the first prompt with tools. A harness may make other calls before that one."""
    offers_tools = bool(model.requests_with_tools)
    for length, request in zip(prompt_lengths, model.requests, strict=False):
        if request.tools or not offers_tools:
            return length
    return None


def _find_episode_problems(model: ScriptedModel, episode: Episode) -> Iterator[str]:
    declared_shell = model.recipe.shell_tool
    used_shell = model.shell.name if model.shell else None
    tools = model.tool_names
    if declared_shell and not tools:
        yield "it offered the model no tools; switch on its native tool calls"
    elif declared_shell and used_shell != declared_shell:
        yield f"shell_tool should name the tool that runs a command; the harness offers {', '.join(tools)}"
    elif used_shell and not episode.passed:
        tool_outputs = [message.text for message in episode.transcript if message.role == "tool"]
        last_output = tool_outputs[-1] if tool_outputs else "nothing"
        yield (
            "its commands had no effect; switch off its approvals and its own sandbox. "
            f"The tool said: {last_output[:300]}"
        )
    elif model.has_tried_task and not episode.passed:
        yield "its commands had no effect; check that the harness can parse text_replies.command"

    # Without a shell the model can only say "Done", and an agent may well ask it for more than that.
    kept_asking = not model.has_tried_task and episode.ending == "out of calls"
    if episode.ending != "finished" and not kept_asking:
        yield (
            f"it did not end when the model was done ({episode.ending}); "
            "set finish_command, or run it without a terminal"
        )

    if tools and not _has_tool_search(model):
        for server in _find_unseen_servers(model):
            yield (
                f"no tool of the MCP server {server} was offered; "
                "check that its command starts in the sandbox"
            )


def _give_advice(model: ScriptedModel) -> Iterator[str]:
    recipe = model.recipe
    with_tools = model.requests_with_tools
    if model.requests and not model.has_tried_task and not recipe.shell_tool:
        cause = "none of its tools runs a command" if with_tools else "it offered the model no tools"
        yield (
            f"{cause}, so the task was not tried, and a warm start needs a teacher; "
            "if it can run commands, say how in shell_tool or text_replies"
        )

    for before, after in pairwise(model.requests if recipe.text_replies else with_tools):
        change = _describe_history_change(before, after)
        if change:
            yield (
                f"{change}. Each such change opens a branch, "
                "whose whole prompt is computed again; switch it off if you can"
            )
            break

    side_calls = len(model.requests) - len(with_tools)
    if with_tools and side_calls:
        yield (
            f"{side_calls} of its calls offered no tools, such as for a title; "
            "they are trained on too, so switch them off if you can"
        )

    if _has_tool_search(model):
        for server in _find_unseen_servers(model):
            yield (
                f"the MCP server {server} did not show: it has not started, or its tools are behind a search"
            )
    if model.shell and not recipe.shell_tool:
        yield f'set shell_tool = "{model.shell.name}", so that a warm start can use it'
    unpinned = _find_unpinned(recipe)
    if unpinned:
        yield f"pin the version of {', '.join(unpinned)}, or scores will not compare from week to week"


def _has_tool_search(model: ScriptedModel) -> bool:
    """Return whether the harness has a tool that searches for other tools, which it may otherwise hide."""
    return any(map(_TOOL_SEARCH_NAME.search, model.tool_names))


def _find_unseen_servers(model: ScriptedModel) -> list[str]:
    """Return the recipe's MCP servers of which no request names a tool.

    Messages are searched too, because a harness may only list a tool there until the model asks for it.
    """
    messages = [message.content for request in model.requests for message in request.messages]
    text = " ".join([*model.tool_names, *messages])
    return [
        server
        for server in model.recipe.mcp_servers
        if not re.search(server.replace("-", "[-_]") + r"_+\w", text)
    ]


def _find_unpinned(recipe: Recipe) -> list[str]:
    install = recipe.install
    unpinned = [package for package in (*install.npm, *install.pip) if not _PINNED_PACKAGE.search(package)]
    if install.image and not _PINNED_IMAGE.search(install.image):
        unpinned.append(install.image)
    return unpinned


def _describe_history_change(before: Request, after: Request) -> str | None:
    """Say how a request differs from the one before it, other than by adding messages."""
    if before.tools != after.tools:
        return "its tools changed from one call to the next"
    for old, new in zip(before.messages, after.messages, strict=False):
        if old.content.strip() == new.content.strip() and old.role == new.role:
            continue
        first_difference = len(commonprefix([old.content, new.content]))  # noqa: RUF071 (these are not paths)
        start = max(first_difference - _EXCERPT_CHARACTERS // 2, 0)
        old_excerpt = json.dumps(old.content[start : start + _EXCERPT_CHARACTERS])
        new_excerpt = json.dumps(new.content[start : start + _EXCERPT_CHARACTERS])
        return f"it changed an earlier {old.role} message from {old_excerpt} to {new_excerpt}"
    return None

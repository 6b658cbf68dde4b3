"""One scripted episode under a recipe, and what it shows to be wrong."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from lorimer.core.records import Episode, Record, count_branches, count_prompt_tokens
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, find_tool
from lorimer.harness.recipes.recipe import Recipe

CHECK_TASK = {
    "task.toml": "",
    "instruction.md": "Create the files one and two.\n",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\n",
    "tests/test.sh": "#!/bin/bash\n[ -f one -a -f two ]; echo $((! $?)) > /logs/verifier/reward.txt\n",
}
_COMMANDS = ("touch /app/one", "touch /app/two")
_SHELL_NAME = re.compile(r"bash|shell|terminal", re.I)
_RUNNING_NAME = re.compile(r"exec|command|run", re.I)
_COMMAND_PARAMETER = re.compile(r"command|cmd", re.I)
_SEARCH_LIKE = re.compile(r"tool_?search", re.I)
_DOWNLOADS = re.compile(r"\b(npx|uvx|bunx|pnpx|npm +(?:i|install|ci)|pip3? +install)\b")
_SHOWN = 40


class Diagnosis(Record):
    """`prompt_tokens` is the harness's own share: its first call, with tools if any has them.

    `advice` is no failure.
    """

    harness: str
    version: str
    profile: str
    ok: bool
    dialects: list[str]
    prompt_tokens: int | None
    tools: list[str]
    calls: int
    branches: int
    solved: bool
    problems: list[str]
    advice: list[str]


@dataclass
class ScriptedModel:
    """Speaks for the model: two commands if it has a shell tool, and then it is done."""

    recipe: Recipe
    requests: list[Request] = field(default_factory=list)
    shell: Tool | None = None
    _said: int = 0

    async def __call__(self, request: Request) -> Message:
        self.requests.append(request)
        commands = [*_COMMANDS, *filter(None, [self.recipe.finish_command])]
        takers = [tool for tool in request.tools if tool.properties]
        shell = find_tool(self.recipe.shell_tool or "", takers) or next(
            filter(_looks_like_a_shell, takers), None
        )
        if shell is None or self._said == len(commands):
            return Message("assistant", "Done")
        call = ToolCall(shell.name, {_first_parameter(shell): commands[self._said]})
        self.shell = shell
        self._said += 1
        return Message("assistant", "", (call,))


def _looks_like_a_shell(tool: Tool) -> bool:
    """A name such as execute_sql is not enough: no other kind of tool should be called on a guess."""
    takes_a_command = _RUNNING_NAME.search(tool.name) and _COMMAND_PARAMETER.search(_first_parameter(tool))
    return bool(_SHELL_NAME.search(tool.name) or takes_a_command)


def _first_parameter(tool: Tool) -> str:
    return next(iter(tool.required or tool.properties))


def diagnose(
    name: str, profile: str, script: ScriptedModel, episode: Episode | str, context: int | None
) -> Diagnosis:
    """In place of an episode, why there was none. `context` is the most that a prompt may take."""
    recipe, acting = script.recipe, [one for one in script.requests if one.tools]
    calls = [] if isinstance(episode, str) else episode.calls
    lengths = [
        length
        for length, request in zip(count_prompt_tokens(calls), script.requests, strict=False)
        if request.tools or not acting
    ]
    tools = list(dict.fromkeys(tool.name for one in acting for tool in one.tools))
    problems = [episode] if isinstance(episode, str) else list(_problems(script, episode, tools))
    if found := _DOWNLOADS.search(recipe.command):
        problems.append(
            f"its command runs {found[0]}, but an episode downloads nothing; move that to [install]"
        )
    if context and lengths and lengths[0] >= context:
        problems.append(
            f"its prompt does not fit in {context:,} tokens; "
            "raise episode.context_tokens, or give it a smaller profile"
        )
    return Diagnosis(
        harness=name,
        version=recipe.full_version,
        profile=profile,
        ok=not problems,
        dialects=list(dict.fromkeys(one.api for one in script.requests)),
        prompt_tokens=next(iter(lengths), None),
        tools=tools,
        calls=len(calls),
        branches=count_branches(calls),
        solved=not isinstance(episode, str) and episode.passed,
        problems=problems,
        advice=list(_advice(script, acting)),
    )


def _problems(script: ScriptedModel, episode: Episode, tools: Sequence[str]) -> Iterator[str]:
    recipe = script.recipe
    if recipe.shell_tool and not tools:
        yield "it offered the model no tools; switch on its native tool calls"
    elif recipe.shell_tool and (script.shell is None or script.shell.name != recipe.shell_tool):
        yield f"shell_tool should name the tool that runs a command; it offers {', '.join(tools)}"
    elif script.shell and not episode.passed:
        last = next((one.text for one in reversed(episode.transcript) if one.role == "tool"), "nothing")
        yield (
            "its commands had no effect; switch off its approvals and its own sandbox. "
            f"The tool said: {last[:300]}"
        )
    # Without a shell the script can only say "Done", and an agent may well ask it for more than that.
    wanted_more = script.shell is None and episode.ending == "out of calls"
    if episode.ending != "finished" and not wanted_more:
        yield (
            f"it did not end when the model was done ({episode.ending}); "
            "set finish_command, or run it without a terminal"
        )
    for server in _unheard_of(script) if tools and not any(map(_SEARCH_LIKE.search, tools)) else ():
        yield f"no tool of the MCP server {server} was offered; check that its command starts in the sandbox"


def _unheard_of(script: ScriptedModel) -> list[str]:
    """A harness may only list a tool's name in its prompt, until the model asks for it."""
    words = [
        text
        for one in script.requests
        for text in (*(tool.name for tool in one.tools), *(said.content for said in one.messages))
    ]
    return [
        name
        for name in script.recipe.mcp_servers
        if not re.search(name.replace("-", "[-_]") + r"_+\w", " ".join(words))
    ]


def _advice(script: ScriptedModel, acting: Sequence[Request]) -> Iterator[str]:
    recipe = script.recipe
    if script.requests and not script.shell and not recipe.shell_tool:
        lack = "none of its tools runs a command" if acting else "it offered the model no tools"
        yield (
            f"{lack}, so the task was not tried, and a warm start needs a teacher; "
            "if it has a shell tool, name that in shell_tool"
        )
    if change := next(filter(None, (_change(*pair) for pair in pairwise(acting))), None):
        yield (
            f"{change}. Each such change opens a branch, "
            "whose whole prompt is computed again; switch it off if you can"
        )
    if aside := len(script.requests) - len(acting) if acting else 0:
        yield (
            f"{aside} of its calls offered no tools, such as for a title; "
            "they are trained on too, so switch them off if you can"
        )
    if any(_SEARCH_LIKE.search(tool.name) for one in acting for tool in one.tools):
        for server in _unheard_of(script):
            yield (
                f"the MCP server {server} did not show: it has not started, or its tools are behind a search"
            )
    if script.shell and not recipe.shell_tool:
        yield f'set shell_tool = "{script.shell.name}", so that a warm start can use it'
    loose = [one for one in (*recipe.install.npm, *recipe.install.pip) if not re.search(r".@\d|==|#|@ ", one)]
    image = recipe.install.image
    if loose := loose + ([image] if image and not re.search(r"@|:(?!latest$)[^/]+$", image) else []):
        yield f"pin the version of {', '.join(loose)}, or scores will not compare from week to week"


def _change(before: Request, after: Request) -> str | None:
    if before.tools != after.tools:
        return "its tools changed from one call to the next"
    for old, new in zip(before.messages, after.messages, strict=False):
        if old.content.strip() != new.content.strip() or old.role != new.role:
            at = max(
                sum(1 for _ in takewhile(bool, map(str.__eq__, old.content, new.content))) - _SHOWN // 2, 0
            )
            was, now = (json.dumps(one.content[at : at + _SHOWN]) for one in (old, new))
            return f"it changed an earlier {old.role} message from {was} to {now}"
    return None

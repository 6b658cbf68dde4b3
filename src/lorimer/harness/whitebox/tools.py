"""A white-box harness's tools, under original, aliased or opaque names."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from shlex import quote
from typing import Any

from lorimer.core.seeds import make_rng
from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema
from lorimer.harness.whitebox.options import AgentOptions, ExtraTool
from lorimer.sandbox.protocol import CommandResult

# No synonyms are known for a server's tools, so their aliases are the ways in which harnesses name them.
_ALIASES = ("mcp__{server}__{tool}", "{server}__{tool}", "{server}_{tool}", "mcp_{tool}", "{server}-{tool}")
_LONGEST_NAME = 60  # The APIs allow 64, and a number may be added.


@dataclass(frozen=True)
class ServerTool:
    server: str
    tool: Tool
    call: Callable[[Mapping[str, Any]], Awaitable[CommandResult]]


def as_offered(tools: Sequence[ServerTool], style: str, built_in: Sequence[str], rng: Random) -> list[Tool]:
    """Return each tool under a name that every tool format can hold, and that no other tool has."""
    if style == "opaque":
        letter = built_in[-1][0]
        numbers = range(len(built_in) + max(len(tools), 10))
        free = [f"{letter}{number}" for number in numbers if f"{letter}{number}" not in built_in]
        # An instruction may ask for a tool by its name, so the description keeps that.
        return [
            replace(one.tool, name=name, description=f"{one.tool.description} ({one.tool.name})".lstrip())
            for one, name in zip(tools, rng.sample(free, len(tools)), strict=True)
        ]
    pattern = rng.choice(_ALIASES) if style == "aliases" else "{tool}"
    taken = set(built_in)
    offered = []
    for one in tools:
        name = _plain(pattern.format(server=one.server, tool=one.tool.name))
        if name in taken:
            name = _plain(f"{one.server}_{one.tool.name}")
        if name in taken:
            name = next(f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in taken)
        taken.add(name)
        offered.append(replace(one.tool, name=name))
    return offered


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[-_LONGEST_NAME:]


Shell = Callable[[str], Awaitable[CommandResult]]

# Replaces the first match. `read -d ''` keeps the trailing newlines that $(cat) would drop.
_EDIT = """IFS= read -r -d '' text < "$path" && { echo 'not a text file'; exit 1; }
[[ -f $path ]] || exit 1
[[ $text == *"$old"* ]] || { echo 'old text not found'; exit 1; }
printf %s "${text/"$old"/"$new"}" > "$path"
"""


def write_command(path: str, text: str, redirect: str = ">") -> str:
    folder = f'path={quote(path)}; mkdir -p -- "$(dirname -- "$path")"'
    lines = text if text.endswith("\n") or not text else f"{text}\n"
    return f'{folder} && printf %s {quote(lines)} {redirect} "$path"'


def _edit_command(path: str, old: str, new: str) -> str:
    return f"path={quote(path)} old={quote(old)} new={quote(new)}\n{_EDIT}"


@dataclass(frozen=True)
class _Ability:
    """`command` gives the shell command for a call. A distractor has none, and does nothing."""

    names: tuple[str, ...]  # the original, then its aliases
    description: str
    parameters: tuple[str, ...] = ()
    command: Callable[..., str] | None = None
    example: dict[str, str] | None = None


_ABILITIES = (
    _Ability(
        ("bash", "shell", "run", "exec", "terminal"), "run it", ("command",), str, example={"command": "ls"}
    ),
    _Ability(("read", "view", "show", "open"), "show file", ("path",), lambda path: f"cat -- {quote(path)}"),
    _Ability(("write", "save", "put", "store"), "save file", ("path", "text"), write_command),
    _Ability(("edit", "replace", "patch", "swap"), "change file", ("path", "old", "new"), _edit_command),
    _Ability(("wait", "pause", "idle"), "do nothing"),
    _Ability(("ping", "status", "health"), "check link"),
)
_BY_KIND = {ability.names[0]: ability for ability in _ABILITIES}
RESERVED_NAMES = {name for ability in _ABILITIES for name in ability.names}


def _ability_of(tool: ExtraTool) -> _Ability:
    def command(*arguments: str) -> str:
        variables = (f"{name}={quote(value)}" for name, value in zip(tool.parameters, arguments, strict=True))
        return "\n".join([*variables, tool.command or ""])

    return _Ability((tool.name,), tool.description, tuple(tool.parameters), command if tool.command else None)


class ToolSet:
    """`variant` picks among the aliases and opaque ids, so that a model cannot learn one set by heart."""

    def __init__(self, traits: AgentOptions, variant: int) -> None:
        rng = make_rng("tools", traits.tool_style, variant)
        abilities = [*(_BY_KIND[kind] for kind in traits.tools), *map(_ability_of, traits.extra_tools)]
        taken = {*traits.tool_names.values(), *(tool.name for tool in traits.extra_tools)}
        names = [ability.names[0] for ability in abilities]
        if traits.tool_style == "aliases":
            aliases = ([name for name in one.names[1:] if name not in taken] for one in abilities)
            names = [rng.choice(own or [name]) for name, own in zip(names, aliases, strict=True)]
        elif traits.tool_style == "opaque":
            letter, numbers = rng.choice("fkqtx"), range(max(len(abilities) + len(taken), 10))
            ids = [name for number in numbers if (name := f"{letter}{number}") not in taken]
            names = rng.sample(ids, len(abilities))
        for kind, name in traits.tool_names.items():
            names[traits.tools.index(kind)] = name
        self._style = traits.tool_style
        self._rng = rng
        self._server_tools: dict[str, ServerTool] = {}
        self._abilities = dict(zip(names, abilities, strict=True))
        self.shell_name = names[traits.tools.index("bash")]
        is_shown = traits.tool_example == "command"
        self.tools = tuple(
            Tool(name, one.description, make_text_schema(*one.parameters), one.example if is_shown else None)
            for name, one in self._abilities.items()
        )

    def add(self, server_tools: Sequence[ServerTool]) -> None:
        """Offer the tools of a task's MCP servers after the others, whose names stay as they are."""
        offered = as_offered(server_tools, self._style, [tool.name for tool in self.tools], self._rng)
        self._server_tools |= {tool.name: own for tool, own in zip(offered, server_tools, strict=True)}
        self.tools += tuple(offered)

    async def execute(self, call: ToolCall, shell: Shell) -> CommandResult:
        """A wrong name or a missing argument is something for the model to read, never an exception."""
        if call.name in self._server_tools:
            return await self._server_tools[call.name].call(call.arguments)
        ability = self._abilities.get(call.name)
        if ability is None:
            names = ", ".join(tool.name for tool in self.tools)
            return CommandResult(f"unknown tool; use {names}", exit_code=127)
        arguments = [call.arguments.get(name) for name in ability.parameters]
        if not all(isinstance(argument, str) for argument in arguments):
            return CommandResult(f"give {', '.join(ability.parameters)}, one per line", exit_code=2)
        if ability.command is None:
            return CommandResult("ok", exit_code=0)
        return await shell(ability.command(*arguments))

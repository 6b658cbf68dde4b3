"""This module holds a white-box harness's tools, and gives them original, aliased or opaque names."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from shlex import quote
from typing import Any

from lorimer.core.seeds import make_rng
from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema
from lorimer.harness.whitebox.options import AgentOptions, ExtraTool
from lorimer.sandbox.protocol import CommandResult
from lorimer.tasks.screen.program.actions import list_tools
from lorimer.tasks.screen.settings import Screen

# This function runs a command in the episode's sandbox.
Shell = Callable[[str], Awaitable[CommandResult]]
# This function calls a tool of the task's screen, by its original name.
CallScreen = Callable[[str, Mapping[str, Any]], Awaitable[CommandResult]]

_MIN_OPAQUE_IDS = 10
_OPAQUE_LETTERS = "fkqtx"
_SCREEN_TOOL_ALIASES = {
    "click": ("tap", "left_click", "mouse_click"),
    "type": ("input", "enter_text", "type_text"),
    "key": ("press", "hotkey", "keypress"),
    "scroll": ("wheel", "swipe", "pan"),
    "screenshot": ("look", "capture", "observe"),
}
# No synonyms are known for a server's tools, so their aliases are the ways in which harnesses name them.
_SERVER_TOOL_ALIASES = (
    "mcp__{server}__{tool}",
    "{server}__{tool}",
    "{server}_{tool}",
    "mcp_{tool}",
    "{server}-{tool}",
)
_MAX_NAME_LENGTH = 60  # The APIs allow 64, and a number may be added.

# This script replaces the first match. `read -d ''` keeps the trailing newlines that $(cat) would drop.
_EDIT_SCRIPT = """IFS= read -r -d '' text < "$path" && { echo 'not a text file'; exit 1; }
[[ -f $path ]] || exit 1
[[ $text == *"$old"* ]] || { echo 'old text not found'; exit 1; }
printf %s "${text/"$old"/"$new"}" > "$path"
"""


def build_write_command(path: str, text: str, redirect: str = ">") -> str:
    """Return a command that writes a text to a file, creates its folder, and ends its last line."""
    make_folder = f'path={quote(path)}; mkdir -p -- "$(dirname -- "$path")"'
    if text and not text.endswith("\n"):
        text += "\n"
    return f'{make_folder} && printf %s {quote(text)} {redirect} "$path"'


def _build_read_command(path: str) -> str:
    return f"cat -- {quote(path)}"


def _build_edit_command(path: str, old: str, new: str) -> str:
    return f"path={quote(path)} old={quote(old)} new={quote(new)}\n{_EDIT_SCRIPT}"


@dataclass(frozen=True)
class _ShellTool:
    """A shell tool turns a call into a command. A distractor has no `build_command`, and does nothing."""

    name: str
    aliases: tuple[str, ...]
    description: str
    parameters: tuple[str, ...] = ()
    build_command: Callable[..., str] | None = None
    example: dict[str, str] | None = None


_BUILT_IN_TOOLS = (
    _ShellTool("bash", ("shell", "run", "exec", "terminal"), "run it", ("command",), str, {"command": "ls"}),
    _ShellTool("read", ("view", "show", "open"), "show file", ("path",), _build_read_command),
    _ShellTool("write", ("save", "put", "store"), "save file", ("path", "text"), build_write_command),
    _ShellTool(
        "edit", ("replace", "patch", "swap"), "change file", ("path", "old", "new"), _build_edit_command
    ),
    _ShellTool("wait", ("pause", "idle"), "do nothing"),
    _ShellTool("ping", ("status", "health"), "check link"),
)
_BUILT_IN_BY_KIND = {tool.name: tool for tool in _BUILT_IN_TOOLS}
RESERVED_NAMES = {name for tool in _BUILT_IN_TOOLS for name in (tool.name, *tool.aliases)}


@dataclass(frozen=True)
class ServerTool:
    """A server tool is a tool of one of the task's MCP servers, with the function that calls it."""

    server: str
    tool: Tool
    call: Callable[[Mapping[str, Any]], Awaitable[CommandResult]]


class ToolSet:
    """A tool set holds the `tools` that the model is offered in one episode, and executes its calls.

    `variant` seeds the choice of aliases and opaque ids, so that a model cannot learn one set by heart.
    With a `screen`, that screen's tools come first, and `screen_names` maps their original names to these.
    """

    def __init__(self, options: AgentOptions, variant: int, screen: Screen | None = None) -> None:
        self._style = options.tool_style
        self._rng = make_rng("tools", options.tool_style, variant)
        self._server_tools: dict[str, ServerTool] = {}

        shell_tools = [_BUILT_IN_BY_KIND[kind] for kind in options.tools]
        shell_tools += map(_convert_extra_tool, options.extra_tools)
        names = _name_shell_tools(shell_tools, options, self._rng)
        self._shell_tools = dict(zip(names, shell_tools, strict=True))
        self.shell_name = names[options.tools.index("bash")] if "bash" in options.tools else ""

        shows_example = options.tool_example == "command"
        self.tools = tuple(
            Tool(
                name,
                tool.description,
                make_text_schema(*tool.parameters),
                tool.example if shows_example else None,
            )
            for name, tool in self._shell_tools.items()
        )

        self.screen_names = _name_screen_tools(options, names, self._rng) if screen else {}
        self._call_screen: CallScreen | None = None
        if screen:
            self.tools = _build_screen_tools(screen, self.screen_names, shows_example) + self.tools

    def connect_screen(self, call_screen: CallScreen) -> None:
        self._call_screen = call_screen

    def add(self, server_tools: Sequence[ServerTool]) -> None:
        """Offer the tools of a task's MCP servers after the others, whose names stay as they are."""
        taken_names = [tool.name for tool in self.tools]
        if self._style == "opaque":
            offered = _give_opaque_ids(server_tools, taken_names, self._rng)
        else:
            pattern = self._rng.choice(_SERVER_TOOL_ALIASES) if self._style == "aliases" else "{tool}"
            offered = _give_unique_names(server_tools, taken_names, pattern)
        for tool, server_tool in zip(offered, server_tools, strict=True):
            self._server_tools[tool.name] = server_tool
        self.tools += tuple(offered)

    async def execute(self, call: ToolCall, shell: Shell) -> CommandResult:
        """Run a call. A wrong name or a missing argument is a result for the model to read, not an error."""
        if call.name in self._server_tools:
            return await self._server_tools[call.name].call(call.arguments)
        for original_name, name in self.screen_names.items():
            if name == call.name:
                if self._call_screen is None:  # The agent has broken it in an earlier step.
                    return CommandResult("the screen has stopped", exit_code=1)
                return await self._call_screen(original_name, call.arguments)
        shell_tool = self._shell_tools.get(call.name)
        if shell_tool is None:
            names = ", ".join(tool.name for tool in self.tools)
            return CommandResult(f"unknown tool; use {names}", exit_code=127)

        arguments = [call.arguments.get(name) for name in shell_tool.parameters]
        if not all(isinstance(argument, str) for argument in arguments):
            return CommandResult(f"give {', '.join(shell_tool.parameters)}, one per line", exit_code=2)
        if shell_tool.build_command is None:
            return CommandResult("ok", exit_code=0)
        return await shell(shell_tool.build_command(*arguments))


def _convert_extra_tool(tool: ExtraTool) -> _ShellTool:
    def build_command(*arguments: str) -> str:
        pairs = zip(tool.parameters, arguments, strict=True)
        assignments = [f"{name}={quote(value)}" for name, value in pairs]
        return "\n".join([*assignments, tool.command or ""])

    return _ShellTool(
        name=tool.name,
        aliases=(),
        description=tool.description,
        parameters=tuple(tool.parameters),
        build_command=build_command if tool.command else None,
    )


def _name_shell_tools(tools: Sequence[_ShellTool], options: AgentOptions, rng: Random) -> list[str]:
    """Return a name for each tool in the harness's style, except where the options fix one."""
    fixed_names = {*options.tool_names.values(), *(tool.name for tool in options.extra_tools)}
    if options.tool_style == "aliases":
        names = []
        for tool in tools:
            free_aliases = [alias for alias in tool.aliases if alias not in fixed_names]
            names.append(rng.choice(free_aliases or [tool.name]))
    elif options.tool_style == "opaque":
        letter = rng.choice(_OPAQUE_LETTERS)
        id_count = max(len(tools) + len(fixed_names), _MIN_OPAQUE_IDS)
        names = rng.sample(_list_free_ids(letter, id_count, fixed_names), len(tools))
    else:
        names = [tool.name for tool in tools]

    for index, kind in enumerate(options.tools):
        names[index] = options.tool_names.get(kind, names[index])
    return names


def _name_screen_tools(options: AgentOptions, other_names: Sequence[str], rng: Random) -> dict[str, str]:
    """Return a name for each of a screen's tools in the harness's style, which no other tool has."""
    fixed_names: dict[str, str] = {str(kind): name for kind, name in options.tool_names.items()}
    taken = {*other_names, *fixed_names.values()}
    # All of an episode's opaque ids begin with the same letter.
    letter = other_names[-1][0] if other_names else rng.choice(_OPAQUE_LETTERS)

    names = {}
    for kind, aliases in _SCREEN_TOOL_ALIASES.items():
        if options.tool_style == "opaque":
            choices = _list_free_ids(letter, max(len(taken) + 1, _MIN_OPAQUE_IDS), taken)
        elif options.tool_style == "aliases":
            choices = [alias for alias in aliases if alias not in taken]
        else:
            choices = [] if kind in taken else [kind]
        name = rng.choice(choices or [f"screen_{kind}"])
        if kind in fixed_names and fixed_names[kind] not in other_names:
            name = fixed_names[kind]
        names[kind] = name
        taken.add(name)
    return names


def _build_screen_tools(screen: Screen, names: Mapping[str, str], shows_example: bool) -> tuple[Tool, ...]:
    examples = {"click": {"x": screen.width // 2, "y": screen.height // 2}} if shows_example else {}
    return tuple(
        Tool(names[tool["name"]], tool["description"], tool["inputSchema"], examples.get(tool["name"]))
        for tool in list_tools(screen.model_dump())
    )


def _list_free_ids(letter: str, id_count: int, taken_names: Collection[str]) -> list[str]:
    ids = [f"{letter}{number}" for number in range(id_count)]
    return [name for name in ids if name not in taken_names]


def _give_opaque_ids(tools: Sequence[ServerTool], taken_names: Sequence[str], rng: Random) -> list[Tool]:
    """Return the servers' tools under ids that have the same letter as the other tools' ids."""
    letter = taken_names[-1][0]
    id_count = len(taken_names) + max(len(tools), _MIN_OPAQUE_IDS)
    ids = rng.sample(_list_free_ids(letter, id_count, taken_names), len(tools))
    offered = []
    for server_tool, name in zip(tools, ids, strict=True):
        tool = server_tool.tool
        # An instruction may ask for a tool by its name, so the description keeps that.
        description = f"{tool.description} ({tool.name})".lstrip()
        offered.append(replace(tool, name=name, description=description))
    return offered


def _give_unique_names(tools: Sequence[ServerTool], taken_names: Sequence[str], pattern: str) -> list[Tool]:
    """Return the servers' tools, named by a pattern. A taken name gets its server's, and then a number."""
    taken = set(taken_names)
    offered = []
    for server_tool in tools:
        tool = server_tool.tool
        name = _sanitize_name(pattern.format(server=server_tool.server, tool=tool.name))
        if name in taken:
            name = _sanitize_name(f"{server_tool.server}_{tool.name}")
        if name in taken:
            name = next(f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in taken)
        taken.add(name)
        offered.append(replace(tool, name=name))
    return offered


def _sanitize_name(name: str) -> str:
    """Return a name that every tool format can hold."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[-_MAX_NAME_LENGTH:]

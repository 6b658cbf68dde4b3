"""The tools of a task's MCP servers, named as a white-box harness's tool style has it."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Any

from lorimer.gateway.conversation import Tool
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

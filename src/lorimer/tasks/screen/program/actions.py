"""This module defines a screen's tools, and checks the actions that call them.

An action is a tool's name with its arguments, such as {"tool": "click", "x": 80, "y": 100}.
"""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Action = dict[str, Any]
    Settings = dict[str, Any]  # These are the keys of [metadata.screen].

MAX_TEXT_CHARACTERS = 2000
MAX_SCROLL_PIXELS = 10_000
BUTTONS = ("left", "right", "double")
MODIFIERS = ("alt", "ctrl", "meta", "shift")
# Each key has its name in a browser, its key code there, and its name in X.
KEYS = {
    "Backspace": (8, "BackSpace"),
    "Tab": (9, "Tab"),
    "Enter": (13, "Return"),
    "Escape": (27, "Escape"),
    "PageUp": (33, "Prior"),
    "PageDown": (34, "Next"),
    "End": (35, "End"),
    "Home": (36, "Home"),
    "ArrowLeft": (37, "Left"),
    "ArrowUp": (38, "Up"),
    "ArrowRight": (39, "Right"),
    "ArrowDown": (40, "Down"),
    "Delete": (46, "Delete"),
    **{f"F{number}": (111 + number, f"F{number}") for number in range(1, 13)},
}
_KEY_BY_SPELLING = {
    **{key.lower(): key for key in KEYS},
    **{x_name.lower(): key for key, (_, x_name) in KEYS.items()},
    "esc": "Escape",
    "del": "Delete",
    "space": " ",
    "plus": "+",
}
_MODIFIER_SYNONYMS = {"control": "ctrl", "cmd": "meta", "super": "meta"}


class ScreenError(Exception):
    """An action is not valid, or the screen does not work. The model or the user reads the message."""


def list_tools(settings: Settings) -> list[dict[str, Any]]:
    """Return the tools as MCP lists them. The descriptions are short, because each prompt holds them."""
    integer = {"type": "integer"}
    string = {"type": "string"}
    size = f"{settings['width']}x{settings['height']}"
    click = _define_tool("click", f"click a pixel of {size}", x=integer, y=integer)
    if not settings["url"]:
        click["inputSchema"]["properties"]["button"] = {"type": "string", "enum": list(BUTTONS)}
    return [
        click,
        _define_tool("type", "type it", text=string),
        _define_tool("key", "press Enter, ctrl+a", name=string),
        _define_tool("scroll", "scroll down", x=integer, y=integer, pixels=integer),
        _define_tool("screenshot", "look again"),
    ]


def check_action(tool: object, arguments: dict[str, Any], settings: Settings) -> Action:
    """Return the action for a call, with only the arguments that its tool takes, or raise ScreenError."""
    action: Action = {"tool": tool}
    if tool in ("click", "scroll"):
        action["x"] = _read_integer(arguments, "x", 0, settings["width"] - 1)
        action["y"] = _read_integer(arguments, "y", 0, settings["height"] - 1)

    if tool == "click":
        button = arguments.get("button") or "left"
        if button not in BUTTONS:
            raise ScreenError(f"button must be one of {', '.join(BUTTONS)}")
        if button != "left":
            action["button"] = button
    elif tool == "scroll":
        action["pixels"] = _read_integer(arguments, "pixels", -MAX_SCROLL_PIXELS, MAX_SCROLL_PIXELS)
    elif tool == "type":
        action["text"] = _read_text(arguments, "text")
    elif tool == "key":
        action["name"] = _read_text(arguments, "name")
        parse_key(action["name"])
    elif tool != "screenshot":
        raise ScreenError("tool must be click, type, key, scroll or screenshot")
    return action


def parse_actions(text: str, settings: Settings) -> list[Action]:
    """Return the actions of a JSON Lines text, or raise ScreenError with the number of the first bad line."""
    actions = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            values = _parse_object(line)
            actions.append(check_action(values.get("tool"), values, settings))
        except ScreenError as error:
            raise ScreenError(f"line {number}: {error}") from error
    return actions


def _parse_object(line: str) -> dict[str, Any]:
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ScreenError('it must be one JSON object, like {"tool": "click", "x": 80, "y": 100}')
    return values


def parse_key(name: str) -> tuple[list[str], str]:
    """Return the modifiers and the key in a name such as ctrl+a. The key is in KEYS, or is one character."""
    name = name.strip()
    if name == "+" or name.endswith("++"):
        name = name[:-1] + "plus"
    *held, last = (part.strip() for part in name.split("+"))
    modifiers = [_MODIFIER_SYNONYMS.get(part.lower(), part.lower()) for part in held]
    key = _KEY_BY_SPELLING.get(last.lower().replace("_", ""), last)
    is_character = len(key) == 1 and key.isprintable()
    if not (key in KEYS or is_character) or not set(modifiers) <= set(MODIFIERS):
        raise ScreenError("name must be a key, like Enter, Tab, ArrowDown or ctrl+a")
    if modifiers and is_character and key.isascii():
        key = key.upper() if "shift" in modifiers else key.lower()  # Ctrl+A does not mean shift too.
    return modifiers, key


def _define_tool(tool: str, description: str, **properties: dict[str, str]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": tool, "description": description, "inputSchema": schema}


def _read_integer(arguments: dict[str, Any], name: str, lowest: int, highest: int) -> int:
    value = arguments.get(name)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not lowest <= value <= highest:
        raise ScreenError(f"{name} must be a number from {lowest} to {highest}")
    return round(value)


def _read_text(arguments: dict[str, Any], name: str) -> str:
    value = arguments.get(name)
    text = value.replace("\0", "") if isinstance(value, str) else ""
    if not 0 < len(text) <= MAX_TEXT_CHARACTERS:
        raise ScreenError(f"{name} must be a text of 1 to {MAX_TEXT_CHARACTERS} characters")
    # JSON can spell half of an emoji, which no program can be sent.
    return text.encode(errors="replace").decode()

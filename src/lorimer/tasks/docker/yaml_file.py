"""This module reads untrusted YAML, in which aliases can make a few lines stand for gigabytes."""

import re
from pathlib import Path
from typing import Any

import yaml

from lorimer.core import input_limits
from lorimer.core.errors import first_line
from lorimer.core.text import diagnose_non_plain_text, hint_at_look_alike, read_text
from lorimer.core.wording import format_bytes

# YAML takes a no-break space or a curly quote for part of a word, and would silently misread the file.
_MISTYPED = re.compile(r"(?:[\w.-]+:|-)?(\u00a0)|([\u2018\u201c\u201e])")
_TEXT_SINCE_YAML_1_2 = re.compile(r"yes|no|on|off|=|[-+]?\d[\d_]*(:\d+)+(\.\d*)?|\d{4}-\d\d?-\d\d?\b.*", re.I)


def is_true(value: object) -> bool:
    """Return whether Compose takes a value for true. It also accepts words such as `yes`."""
    return str(value).lower() in ("true", "yes", "y", "on")


class ComposeLoader(yaml.SafeLoader):
    """A ComposeLoader reads values as Compose does. Plain PyYAML reads NO as false, and 22:22 as 1342."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and _TEXT_SINCE_YAML_1_2.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return str(super().resolve(kind, value, implicit))

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Read a mapping, and refuse one that has a key twice."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value[:80]} is given twice")
            seen.add(key.value)
        return node


def read_yaml(file: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[Any, Any]:
    """Return the mapping in a YAML file. Raise ValueError, with the cause, if the file holds none."""
    text = read_text(file, input_limits.SETTINGS_BYTES)
    try:
        cause = diagnose_non_plain_text(text)
        if cause:
            raise ValueError(cause)
        _check_events(text)
        document = yaml.load(text, loader) or {}
        if not isinstance(document, dict):
            raise ValueError("it should be lines like `key: value`")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} cannot be read as YAML: {_explain_error(error, text)}") from error
    return document


def _check_events(text: str) -> None:
    """Check a document's depth and expanded size from the parser's events, before anything is built."""
    size = 0
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # Each one's anchor, and the size at its start.
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            size_by_anchor[anchor] = size - start
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias {event.anchor} holds itself")
            size += size_by_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            size_by_anchor[event.anchor] = len(event.value) + 1
            size += size_by_anchor[event.anchor]
            _check_not_mistyped(event)

        if len(open_collections) > input_limits.NESTING:
            raise ValueError(f"it is nested over {input_limits.NESTING} deep")
        if size > input_limits.SETTINGS_BYTES:
            raise ValueError(f"its aliases stand for over {format_bytes(input_limits.SETTINGS_BYTES)}")


def _check_not_mistyped(scalar: yaml.ScalarEvent) -> None:
    match = _MISTYPED.match(scalar.value)
    is_unquoted = not scalar.style
    if match and is_unquoted and scalar.start_mark:
        line = scalar.start_mark.line + 1
        raise ValueError(f"line {line}: not plain YAML{hint_at_look_alike(match[1] or match[2])}")


def _explain_error(error: Exception, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return first_line(error)

    mark = error.problem_mark
    if text[mark.index : mark.index + 1] == "\t":
        return f"line {mark.line + 1}: YAML takes spaces here, not a tab"

    # The parser notices a key's missing colon only on a later line.
    start = error.context_mark if error.context_mark and "key" in str(error.context) else mark
    line = text[start.index - start.column :].partition("\n")[0]
    return f"line {start.line + 1}: {error.problem}{hint_at_look_alike(line)}"

"""Reading YAML, whose aliases can make a few lines stand for gigabytes."""

import re
from pathlib import Path
from typing import Any

import yaml

from lorimer.core import input_limits
from lorimer.core.errors import first_line
from lorimer.core.text import diagnose_non_plain_text, hint_at_look_alike, read_text
from lorimer.core.wording import format_bytes

# To YAML these are part of a word, so the file would be read as something else without complaint.
_MISTYPED = re.compile(r"(?:[\w.-]+:|-)?(\u00a0)|([\u2018\u201c\u201e])")
_TEXT_SINCE_YAML_1_2 = re.compile(r"yes|no|on|off|=|[-+]?\d[\d_]*(:\d+)+(\.\d*)?|\d{4}-\d\d?-\d\d?\b.*", re.I)


def is_true(value: object) -> bool:
    """Where Compose wants true or false, it also takes words such as yes and no."""
    return str(value).lower() in ("true", "yes", "y", "on")


class ComposeLoader(yaml.SafeLoader):
    """It reads values as Compose does. To PyYAML alone, NO would be false and 22:22 would be 1342."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and _TEXT_SINCE_YAML_1_2.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return str(super().resolve(kind, value, implicit))

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ValueError(
                        f"line {key.start_mark.line + 1}: the key {key.value[:80]} is given twice"
                    )
                seen.add(key.value)
        return node


def read_yaml(file: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[Any, Any]:
    """Raises ValueError with the cause."""
    text = read_text(file, input_limits.SETTINGS_BYTES)
    try:
        if cause := diagnose_non_plain_text(text):
            raise ValueError(cause)
        _check(text)
        if not isinstance(document := yaml.load(text, loader) or {}, dict):
            raise ValueError("it should be lines like `key: value`")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} cannot be read as YAML: {_cause(error, text)}") from error
    return document


def _check(text: str) -> None:
    """From the parser's events, before anything is built."""
    size = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise ValueError(f"the alias {event.anchor} holds itself")
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
            if not event.style and event.start_mark and (found := _MISTYPED.match(event.value)):
                line = event.start_mark.line + 1
                raise ValueError(f"line {line}: not plain YAML{hint_at_look_alike(found[1] or found[2])}")
        if len(unclosed) > input_limits.NESTING:
            raise ValueError(f"it is nested over {input_limits.NESTING} deep")
        if size > input_limits.SETTINGS_BYTES:
            raise ValueError(f"its aliases stand for over {format_bytes(input_limits.SETTINGS_BYTES)}")


def _cause(error: Exception, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return first_line(error)
    if text[mark.index : mark.index + 1] == "\t":
        return f"line {mark.line + 1}: YAML takes spaces here, not a tab"
    # A key's missing colon is only noticed on a later line.
    start = error.context_mark if error.context_mark and "key" in str(error.context) else mark
    line = text[start.index - start.column :].partition("\n")[0]
    return f"line {start.line + 1}: {error.problem}{hint_at_look_alike(line)}"

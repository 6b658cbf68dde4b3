"""This module fills a task's fields into a rubric."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lorimer.core.wording import suggest

# A field has two braces, because single ones are common in a rubric's JSON, code and LaTeX.
_FIELD = re.compile(r"\{\{\s*([^{}\n\"]+?)\s*\}\}")
_WORD_IN_SINGLE_BRACES = re.compile(r"(?<![\w{$])\{(\w+)\}")


def list_rubric_fields(rubric: str) -> list[str]:
    """Return the names of the task's fields that a rubric uses."""
    return _FIELD.findall(rubric)


def find_rubric_problem(rubric: str, fields: Mapping[str, Any]) -> str | None:
    """Return why the rubric cannot be filled in from one task's fields, or None if it can."""
    names = list_rubric_fields(rubric)
    for name in names:
        if name not in fields:
            advice = suggest(name, fields) if fields else "it has no fields"
            return f"the rubric has {{{{{name}}}}}, which is not one of the task's fields; {advice}"
        if fields[name] is None:
            return f"the rubric has {{{{{name}}}}}, and the task has no value in that field"

    for name in _WORD_IN_SINGLE_BRACES.findall(rubric):
        if name in fields and name not in names:
            return f"the rubric has {{{name}}}, which would stay as it is; write the field as {{{{{name}}}}}"
    return None


def fill_rubric(rubric: str, fields: Mapping[str, Any]) -> str:
    """Replace each `{{name}}` with that field. A value that is not text is written as JSON."""

    def format_field(placeholder: re.Match[str]) -> str:
        value = fields[placeholder[1]]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    return _FIELD.sub(format_field, rubric)

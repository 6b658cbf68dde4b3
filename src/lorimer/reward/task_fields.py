"""This module copies a task's fields, such as its expected answer, into the evidence of its episodes."""

import json
from itertools import islice

from lorimer.core.redaction import redact
from lorimer.tasks.task import Task

_MAX_FIELDS = 30
_MAX_NAME_CHARACTERS = 100
_MAX_VALUE_CHARACTERS = 2000
# This much more is masked than is kept, so that a secret is still recognised where the cut falls within it.
_MARGIN_CHARACTERS = 1000


def describe_task_fields(task: Task) -> dict[str, str]:
    """Return a row's or a task's metadata as short texts, without the prompt and without secrets."""
    fields = {}
    for name, value in islice(task.metadata.items(), _MAX_FIELDS):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if text.strip() == task.instruction.strip():
            continue
        shown = redact(text[: _MAX_VALUE_CHARACTERS + _MARGIN_CHARACTERS])
        if len(text) > _MAX_VALUE_CHARACTERS:
            shown = f"{shown[:_MAX_VALUE_CHARACTERS]}… ({len(text):,} characters in all)"
        fields[name[:_MAX_NAME_CHARACTERS]] = shown
    return fields

"""The form that starts a run. Each field but the last two sets one key of the config."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from lorimer.config.loading import flatten_settings
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.names import GOALS, Goal

_TRAINING: tuple[Goal, ...] = ("train",)


@dataclass(frozen=True)
class FormField:
    """An empty text leaves its key as it is."""

    key: str | None
    default: str | int
    description: str
    goals: tuple[Goal, ...] = GOALS


FORM = {
    "model": FormField(
        "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name, or s3://bucket/folder."
    ),
    "tasks": FormField(
        "tasks", "builtin", "builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER."
    ),
    "rounds": FormField("rounds", 2, "How often to rewrite tasks, train and evaluate.", _TRAINING),
    "harnesses": FormField(
        "harness.train",
        "",
        "With commas, like claude-code,codex,S0T1O2C0W1. Empty: 18 varied ones of Lorimer's.",
    ),
    "held_out_harnesses": FormField(
        "harness.held_out", "", "For evaluation alone. Empty: 18 others. [] for none.", _TRAINING
    ),
    "train_gpus": FormField("train.gpus", 0, "GPUs for each of the trainer's pods.", _TRAINING),
    "engine_gpus": FormField("engine.gpus", 0, "GPUs for each model server. With any, it is vLLM."),
    "workers": FormField("cluster.workers", 1, "Pods that share the playing of each batch.", _TRAINING),
    "series": FormField(
        "series", "", "Runs with the same name here go on from one another. Set it for a schedule.", _TRAINING
    ),
    "settings": FormField(
        None, "", "Any other keys, with spaces between: train.steps=10 episode.max_turns=6"
    ),
    "run": FormField(None, "", "s3://bucket/folder, to resume a run. Empty: a new one under LORIMER_STORE."),
}


def select_fields(goal: Goal) -> dict[str, FormField]:
    return {name: field for name, field in FORM.items() if goal in field.goals}


def fill_form(config: Config | None, goal: Goal) -> dict[str, str | int]:
    """The form that asks for the same run as a config."""
    given = flatten_settings(config.model_dump(exclude_unset=True, exclude_none=True)) if config else {}
    values: dict[str, str | int] = {}
    for name, field in select_fields(goal).items():
        value = given.pop(field.key, field.default) if field.key else field.default
        values[name] = value if isinstance(value, int | str) else _text(value)
    values["settings"] = shlex.join(f"{key}={_text(value)}" for key, value in given.items())
    if unsafe := [
        name for name, value in values.items() if re.search(r"\{\{|\$\$|\$\(|[\x00-\x1f]", str(value))
    ]:
        raise InputError(
            f"{unsafe[0]} holds {{{{, $$, $( or a control character, which a cluster would replace"
        )
    return values


def _text(value: Any) -> str:
    """As after --set."""
    words = value if isinstance(value, list) else [value]
    is_plain = words and all(
        isinstance(word, str) and re.fullmatch(r"[A-Za-z][\w./:-]*", word) for word in words
    )
    return ",".join(words) if is_plain else json.dumps(value, ensure_ascii=False)

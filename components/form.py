"""This module defines a pipeline's parameters, which the orchestrator's UI shows as a form."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from lorimer.config.loading import flatten_settings
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.names import GOALS, Goal

_ONLY_TRAIN: tuple[Goal, ...] = ("train",)
# Argo replaces {{...}}, and Kubernetes replaces $$ and $(...), in a container's arguments.
_UNSAFE_TEXT = re.compile(r"\{\{|\$\$|\$\(|[\x00-\x1f]")
_BARE_WORD = re.compile(r"[A-Za-z][\w./:-]*")


@dataclass(frozen=True)
class FormField:
    """A FormField is one parameter. It sets the config's `key`, if it has one, unless it is left empty."""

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
    "rounds": FormField("rounds", 2, "How many times to rewrite tasks, train and evaluate.", _ONLY_TRAIN),
    "harnesses": FormField(
        "harness.train",
        "",
        "Harnesses to train in, like claude-code,codex,S0T1O2C0W1. Empty: 18 white-box ones.",
    ),
    "held_out_harnesses": FormField(
        "harness.held_out",
        "",
        "Harnesses only to evaluate in. Empty: 18 other white-box ones. [] for none.",
        _ONLY_TRAIN,
    ),
    "train_gpus": FormField("train.gpus", 0, "GPUs for each of the trainer's pods.", _ONLY_TRAIN),
    "engine_gpus": FormField("engine.gpus", 0, "GPUs for each model server. With any, it is vLLM."),
    "workers": FormField("cluster.workers", 1, "How many rollout stages share each batch.", _ONLY_TRAIN),
    "series": FormField(
        "series",
        "",
        "Runs with the same series name continue from one another. Set it for a schedule.",
        _ONLY_TRAIN,
    ),
    "settings": FormField(
        None, "", "Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6"
    ),
    "run": FormField(None, "", "s3://bucket/folder, to resume a run. Empty: a new one under LORIMER_STORE."),
}


def select_fields(goal: Goal) -> dict[str, FormField]:
    """Return the fields of the pipeline for this goal."""
    return {name: field for name, field in FORM.items() if goal in field.goals}


def fill_form(config: Config | None, goal: Goal) -> dict[str, str | int]:
    """Return the parameters that ask for the same run as a config. Keys without a field go in `settings`."""
    settings = flatten_settings(config.model_dump(exclude_unset=True, exclude_none=True)) if config else {}
    form: dict[str, str | int] = {}
    for name, field in select_fields(goal).items():
        value = settings.pop(field.key, field.default) if field.key else field.default
        form[name] = value if isinstance(value, int | str) else _format_value(value)
    form["settings"] = shlex.join(f"{key}={_format_value(value)}" for key, value in settings.items())

    for name, value in form.items():
        if _UNSAFE_TEXT.search(str(value)):
            raise InputError(
                f"{name} holds {{{{, $$, $( or a control character, which a cluster would replace"
            )
    return form


def _format_value(value: Any) -> str:
    """Return a value as it would be written after `--set KEY=`."""
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, str) and _BARE_WORD.fullmatch(item) for item in items):
        return ",".join(items)
    return json.dumps(value, ensure_ascii=False)

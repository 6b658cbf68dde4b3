"""This module defines a pipeline's parameters, which the orchestrator's UI shows as a form."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    """A FormField is one parameter. It sets the config's `key`, if it has one, unless it is left empty.

    Kubeflow's form shows no descriptions, so a field has a word for its default and is never shown empty.
    `words` says what each such word stands for.
    """

    key: str | None
    default: str | int
    description: str
    goals: tuple[Goal, ...] = GOALS
    words: Mapping[str, str] = field(default_factory=dict)

    def read(self, text: str) -> str:
        """Return the value that was typed into this field, which is empty if it sets nothing."""
        return self.words.get(text.strip(), text)

    def write(self, value: str | int) -> str | int:
        """Return a value's word if it has one. The kfp command would send the text [] as a list."""
        words_by_meaning = {meaning: word for word, meaning in self.words.items()}
        return words_by_meaning.get(str(value), value)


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
        "default",
        "Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The default is 18 white-box ones.",
        words={"default": ""},
    ),
    "held_out_harnesses": FormField(
        "harness.held_out",
        "default",
        "Harnesses only to evaluate in, or none. The default is 18 other white-box ones.",
        _ONLY_TRAIN,
        words={"default": "", "none": "[]"},
    ),
    "train_gpus": FormField("train.gpus", 0, "GPUs for each of the trainer's pods.", _ONLY_TRAIN),
    "engine_gpus": FormField("engine.gpus", 0, "GPUs for each model server. With any, it is vLLM."),
    "workers": FormField("cluster.workers", 1, "How many pods share a stage's episodes."),
    "series": FormField(
        "series",
        "none",
        "Runs with the same series name continue from one another. Set it for a schedule.",
        _ONLY_TRAIN,
        words={"none": ""},
    ),
    "settings": FormField(
        None,
        "none",
        "Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6",
        words={"none": ""},
    ),
    "run": FormField(
        None,
        "new",
        "new, for a run under LORIMER_STORE, or s3://bucket/folder to resume one.",
        words={"new": ""},
    ),
}


def select_fields(goal: Goal) -> dict[str, FormField]:
    """Return the fields of the pipeline for this goal."""
    return {name: form_field for name, form_field in FORM.items() if goal in form_field.goals}


def fill_form(config: Config | None, goal: Goal) -> dict[str, str | int]:
    """Return the parameters that ask for the same run as a config. Keys without a field go in `settings`."""
    settings = flatten_settings(config.model_dump(exclude_unset=True, exclude_none=True)) if config else {}
    form: dict[str, str | int] = {}
    for name, form_field in select_fields(goal).items():
        form[name] = form_field.default
        if form_field.key not in settings:
            continue
        value = settings[form_field.key]
        written = value if isinstance(value, int | str) else _format_value(value)
        if written in form_field.words:
            continue  # the field would take it for its own word, so it stays in `settings`
        del settings[form_field.key]
        form[name] = form_field.write(written)

    if settings:
        form["settings"] = shlex.join(f"{key}={_format_value(value)}" for key, value in settings.items())

    for name, value in form.items():
        if _UNSAFE_TEXT.search(str(value)):
            raise InputError(
                f"{name} holds {{{{, $$, $( or a control character, which a cluster would replace"
            )
    return form


def read_form(fields: Sequence[str], settings: str) -> list[str]:
    """Return the overrides that a filled-in form asks for. Each of `fields` is written as `KEY=VALUE`."""
    fields_by_key = {form_field.key: form_field for form_field in FORM.values()}
    overrides = []
    for entry in fields:
        key, _, text = entry.partition("=")
        value = fields_by_key[key].read(text) if key in fields_by_key else text
        if value.strip():
            overrides.append(f"{key}={value}")

    try:
        return overrides + shlex.split(FORM["settings"].read(settings))
    except ValueError as error:
        raise InputError(f"settings: {error}") from error


def _format_value(value: Any) -> str:
    """Return a value as it would be written after `--set KEY=`."""
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, str) and _BARE_WORD.fullmatch(item) for item in items):
        return ",".join(items)
    return json.dumps(value, ensure_ascii=False)

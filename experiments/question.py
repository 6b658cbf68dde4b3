"""This module reads a question's file, which has its arms and what they share."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from lorimer.config.loading import LoadedConfig, flatten_settings, load_config
from lorimer.core.errors import InputError
from lorimer.core.section import Section
from lorimer.core.text import parse_toml, read_text
from lorimer.core.wording import suggest

_HERE = Path(__file__).parent


class Question(Section):
    question: str
    config: str
    """This file in configs/ has the settings that all arms share."""
    arms: dict[str, dict[str, Any]]
    """Each arm changes some of those settings."""
    baselines: list[str] = Field(min_length=1)
    ablations: dict[str, str] = Field(default_factory=dict)
    """An arm is also compared with the arm that is named here, which lacks one of its features."""
    evaluation_harnesses: list[str] = Field(default_factory=list)
    """Each arm's last model is scored in these harnesses, in place of its run's own evaluation."""
    shares_warm_start: bool = False
    needs_writer: bool = False

    @model_validator(mode="after")
    def _names_are_arms(self) -> Self:
        unknown = {*self.baselines, *self.ablations, *self.ablations.values()} - self.arms.keys()
        if unknown:
            raise ValueError(f"{min(unknown)} is not an arm")
        return self

    @property
    def comparisons(self) -> dict[str, list[str]]:
        """These are the arms that each arm is compared with."""
        comparisons = {arm: list(self.baselines) for arm in self.arms if arm not in self.baselines}
        for arm, ablated_arm in self.ablations.items():
            comparisons.setdefault(arm, []).append(ablated_arm)
        return comparisons

    def load_arm(self, arm: str, seed: int, overrides: list[str]) -> LoadedConfig:
        """Load the config of one arm with one seed. The arm's settings win over the `overrides`."""
        settings = flatten_settings(self.arms[arm])
        arm_overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        all_overrides = [*overrides, *arm_overrides, f"seed={seed}"]
        loaded = load_config(_HERE / "configs" / self.config, all_overrides, "--set")
        if self.needs_writer and not loaded.config.writer.is_model:
            raise InputError("this question needs a writer: --set writer.url=URL --set writer.model=NAME")
        return loaded


def list_questions() -> list[str]:
    return sorted(file.stem for file in (_HERE / "questions").glob("*.toml"))


def read_question(name: str) -> Question:
    if name not in list_questions():
        raise InputError(f"there is no question {name!r}; {suggest(name, list_questions())}")
    file = _HERE / "questions" / f"{name}.toml"
    return Question.model_validate(parse_toml(read_text(file), str(file)))

"""A question's file: its arms, and what they share."""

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
    arms: dict[str, dict[str, Any]]
    baselines: list[str] = Field(min_length=1)
    ablations: dict[str, str] = Field(default_factory=dict)
    """For an arm, another that lacks one thing. It is compared with that, as well as with the baselines."""
    exams: list[str] = Field(default_factory=list)
    """Harnesses to score each arm's last model in, in place of its run's own scores."""
    shares_warm_start: bool = False
    needs_writer: bool = False

    @model_validator(mode="after")
    def _names_are_arms(self) -> Self:
        if unknown := {*self.baselines, *self.ablations, *self.ablations.values()} - self.arms.keys():
            raise ValueError(f"{min(unknown)} is not an arm")
        return self

    @property
    def against(self) -> dict[str, list[str]]:
        others = {arm: list(self.baselines) for arm in self.arms if arm not in self.baselines}
        return others | {arm: [*others.get(arm, ()), lesser] for arm, lesser in self.ablations.items()}

    def settings(self, arm: str, seed: int, overrides: list[str]) -> LoadedConfig:
        own = [f"{key}={json.dumps(value)}" for key, value in flatten_settings(self.arms[arm]).items()]
        loaded = load_config(_HERE / "configs" / self.config, [*overrides, *own, f"seed={seed}"])
        if self.needs_writer and not loaded.config.writer.is_model:
            raise InputError("this question needs a writer: --set writer.url=URL --set writer.model=NAME")
        return loaded


def names() -> list[str]:
    return sorted(file.stem for file in (_HERE / "questions").glob("*.toml"))


def read_question(name: str) -> Question:
    if name not in names():
        raise InputError(f"there is no question {name!r}; {suggest(name, names())}")
    file = _HERE / "questions" / f"{name}.toml"
    return Question.model_validate(parse_toml(read_text(file), str(file)))

"""This module defines the config's `[reward]` section."""

import posixpath
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lorimer.core.section import Count, Section
from lorimer.reward.judge.rubric import list_rubric_fields
from lorimer.reward.judge.settings import JudgeConfig

# These are the names of the sources of reward, in the weights and in an episode's scores and parts.
TESTS = "tests"
FUNCTION = "function"
MATCH = "match"
JUDGE = "judge"


def split_function(reference: str) -> tuple[str, str]:
    """Return the file and the function's name in "FILE.py:NAME"."""
    file, _, name = reference.rpartition(":")
    return file, name


def _validate_function(reference: str) -> str:
    file, name = split_function(reference)
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f'it should name a file and a function, like "reward.py:score", not {reference!r}')
    return reference


def _validate_file(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or any(part.startswith(".") for part in path.parts):
        raise ValueError(f"{name!r} should be a path inside the function's folder, and not a hidden one")
    return str(path)


_Weight = Annotated[float, Field(ge=0, le=1e6)]


class RewardWeights(Section):
    """An episode's reward is the [weighted mean](rewards.md#combining-sources) of its sources' scores."""

    tests: _Weight = 1.0
    """This is the weight of a task's tests. A source whose weight is 0 is recorded, but not trained on."""
    function: _Weight = 1.0
    """This is the weight of `reward.function`."""
    match: _Weight = 1.0
    """This is the weight of `reward.match`."""
    judge: _Weight = 1.0
    """This is the weight of the judge."""


class RewardConfig(Section):
    """These settings add [sources of reward](rewards.md) to a task's tests, or take their place."""

    function: Annotated[str, AfterValidator(_validate_function)] | None = None
    """This [Python function](rewards.md#a-reward-function), like `"reward.py:score"`, scores each episode."""
    files: list[Annotated[str, AfterValidator(_validate_file)]] = Field(default_factory=list)
    """The function reads these [files or folders](rewards.md#the-functions-files), which are named from its
    own folder, like `["shop.db"]`. The modules that it imports need no entry."""
    seconds: float = Field(default=60.0, ge=0.1, le=86_400)
    """A call of the function that takes longer than this is stopped, and counts as a failure."""
    workers: Count = 16
    """The function runs in up to this many processes, which start only when calls have to wait."""
    match: Literal["exact", "numeric"] | None = None
    """The final answer scores 1 if it [matches](rewards.md#matches) the task's own answer, and else 0."""
    answer_field: str = Field(default="answer", min_length=1)
    """This field of a row, or of a task's metadata, holds the answer that `match` expects."""
    judge: JudgeConfig = JudgeConfig()
    weights: RewardWeights = RewardWeights()

    @property
    def reads_answers(self) -> bool:
        """Whether a match or a rubric takes the right answer from a task's fields."""
        return bool(self.match or list_rubric_fields(self.judge.rubric))

    @property
    def may_be_shaped(self) -> bool:
        """Whether a function or a judge gives scores, which need not be 0 or 1."""
        return bool(self.function or self.judge.url)

    @property
    def sources(self) -> list[str]:
        """The names of the sources that are set, apart from the tests, which depend on the task."""
        settings = {FUNCTION: self.function, MATCH: self.match, JUDGE: self.judge.url}
        return [name for name, setting in settings.items() if setting]

    def with_function_in(self, folder: str) -> Self:
        """Return these settings with the function's files in another folder."""
        if not self.function:
            return self
        return self.model_copy(update={"function": f"{folder}/{posixpath.basename(self.function)}"})

    @model_validator(mode="after")
    def _check_something_is_rewarded(self) -> Self:
        if not any(getattr(self.weights, name) for name in [TESTS, *self.sources]):
            raise ValueError("every source of reward has a weight of 0, so raise one of reward.weights")
        return self

    @model_validator(mode="after")
    def _check_files_have_function(self) -> Self:
        if self.files and not self.function:
            raise ValueError("files are for a reward function, so set reward.function too")
        return self

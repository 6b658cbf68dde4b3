"""The config's [harness] section."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lorimer.core.errors import InputError
from lorimer.core.section import (
    Count,
    Section,
    deduplicate,
)
from lorimer.harness.names import HarnessSpec, normalize_harness_name
from lorimer.harness.whitebox.space import HarnessSpace

AssignmentRule = Literal["nearest", "random", "same"]


Subset = Literal["balanced", "random", "all"]


def _harness_name(name: str) -> str:
    try:
        return str(HarnessSpec.parse(name))
    except InputError as error:
        raise ValueError(str(error)) from error


_Harnesses = Annotated[list[Annotated[str, AfterValidator(_harness_name)]], AfterValidator(deduplicate)]


class HarnessConfig(Section):
    space: str | None = Field(default=None, min_length=1)
    """A file with [levels and factors of your own](scaling.md#your-own-levels-and-factors)."""
    train: _Harnesses | None = Field(default=None, min_length=1)
    """[harnesses](harnesses.md) to train under. Default: the paper's 18, [selected](scaling.md#selection)
    for balance."""
    held_out: _Harnesses | None = None
    """Harnesses kept for evaluation; may be empty. They are chosen for balance, apart from
    `train`. Default: the paper's other 18."""
    levels: list[str] = Field(default_factory=list)
    """Levels to select from, like `["C0", "W0", "W1"]`; a factor that is not named keeps all of its
    own. Default: all."""
    subset: Subset = "balanced"
    """`"balanced"`, `"random"` or `"all"`."""
    size: Count | None = None
    """How many to select. With other factors, the default is their smallest orthogonal array. Default:
    18."""
    per_task: Count = 2
    """The paper's K: under how many harnesses a task is played, [on successive
    steps](scaling.md#the-schedule)."""
    assignment: AssignmentRule = "nearest"
    """What follows a task's first harness: the `"nearest"`, a `"random"` one, or the `"same"`."""
    adaptive_share: float = Field(default=0, ge=0, le=0.9)
    """Up to 0.9: the share of tasks that go to [harnesses which still
    teach](scaling.md#adaptive-sampling)."""
    weights: dict[str, Annotated[int, Field(gt=0, le=1000)]] = Field(default_factory=dict)
    """Like `{ "claude-code" = 3 }`: shares of the training groups, where any other harness has 1. A
    task stays under a harness that is named here."""

    @property
    def named(self) -> list[str]:
        return [*(self.train or ()), *(self.held_out or ())]

    @field_validator("train", "held_out", "levels")
    @classmethod
    def _levels_exist(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        """Those of a user's file are checked when that is read."""
        check = (
            (lambda name: HarnessSpace().restrict_levels([name]))
            if info.field_name == "levels"
            else HarnessSpace().check
        )
        try:
            for name in names or () if info.data.get("space") is None else ():
                check(name)
        except InputError as error:
            raise ValueError(f"{error}; harness.space names a file that adds more") from error
        return names

    @model_validator(mode="after")
    def _is_one_choice(self) -> Self:
        if both := [
            name
            for name in self.train or ()
            if normalize_harness_name(name) in map(normalize_harness_name, self.held_out or ())
        ]:
            raise ValueError(f"{', '.join(both)} cannot be in both train and held_out")
        if self.train and (self.size or self.subset != "balanced"):
            raise ValueError("train names the harnesses, so size and subset cannot choose them too")
        if self.size and self.subset == "all":
            raise ValueError('the subset "all" takes no size')
        return self

"""This module defines the config's [harness] section."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from lorimer.core.errors import InputError
from lorimer.core.section import Count, Section, deduplicate
from lorimer.harness.names import HarnessSpec, normalize_harness_name
from lorimer.harness.whitebox.space import HarnessSpace

AssignmentRule = Literal["nearest", "random", "same"]
Subset = Literal["balanced", "random", "all"]


def _validate_harness(text: str) -> str:
    try:
        return str(HarnessSpec.parse(text))
    except InputError as error:
        raise ValueError(str(error)) from error


_Harnesses = Annotated[list[Annotated[str, AfterValidator(_validate_harness)]], AfterValidator(deduplicate)]


class HarnessConfig(Section):
    """These settings decide which harnesses a run uses, and how its tasks are shared among them."""

    space: str | None = Field(default=None, min_length=1)
    """This file adds [levels and factors of your own](scaling.md#your-own-levels-and-factors)."""
    train: _Harnesses | None = Field(default=None, min_length=1)
    """The run trains under these [harnesses](harnesses.md). Default: the paper's 18,
    [selected](scaling.md#selection) for balance."""
    held_out: _Harnesses | None = None
    """These harnesses are used only for evaluation, and the list may be empty. If you leave it out, a
    balanced set is chosen that has nothing in common with `train`. Default: the paper's other 18, or none
    if `train` names only files of your own."""
    levels: list[str] = Field(default_factory=list)
    """Harnesses are selected from these levels, like `["C0", "W0", "W1"]`. A factor that is not named
    keeps all of its levels. Default: all."""
    subset: Subset = "balanced"
    """The training harnesses are a `"balanced"` subset, a `"random"` one, or `"all"` that there are."""
    size: Count | None = None
    """This many training harnesses are selected. With other levels or factors, the default is the size of
    their smallest orthogonal array. Default: 18."""
    per_task: Count = 2
    """Each task is run under this many harnesses, [on successive steps](scaling.md#the-schedule). The paper
    calls it K."""
    assignment: AssignmentRule = "nearest"
    """A task's first harness is followed by the `"nearest"` ones, by `"random"` ones, or by the `"same"`
    one."""
    adaptive_share: float = Field(default=0, ge=0, le=0.9)
    """This share of the tasks, up to 0.9, goes to the [harnesses whose groups still give a
    gradient](scaling.md#adaptive-sampling)."""
    weights: dict[str, Annotated[int, Field(gt=0, le=1000)]] = Field(default_factory=dict)
    """These are shares of the training groups, like `{ "claude-code" = 3 }`, where any other harness has 1.
    A task that draws a harness named here stays under that harness."""

    @property
    def named(self) -> list[str]:
        """The harnesses that the user has named, for training or to hold out."""
        return [*(self.train or ()), *(self.held_out or ())]

    @field_validator("train", "held_out", "levels")
    @classmethod
    def _check_levels_exist(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if info.data.get("space") is not None:
            return names  # The names are checked when the user's file of levels is read.
        space = HarnessSpace()
        try:
            for name in names or ():
                if info.field_name == "levels":
                    space.restrict_levels([name])
                else:
                    space.check(name)
        except InputError as error:
            raise ValueError(f"{error}; harness.space names a file that adds more") from error
        return names

    @model_validator(mode="after")
    def _check_settings_agree(self) -> Self:
        held_out = set(map(normalize_harness_name, self.held_out or ()))
        in_both = [text for text in self.train or () if normalize_harness_name(text) in held_out]
        if in_both:
            raise ValueError(f"{', '.join(in_both)} cannot be in both train and held_out")
        if self.train and (self.size or self.subset != "balanced"):
            raise ValueError("train names the harnesses, so size and subset cannot choose them too")
        if self.size and self.subset == "all":
            raise ValueError('the subset "all" takes no size')
        return self

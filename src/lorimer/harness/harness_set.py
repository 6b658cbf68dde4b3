"""This module settles which harnesses a run trains under, and which it holds out for evaluation."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

from lorimer.core.errors import InputError
from lorimer.core.records import Record
from lorimer.core.records.tasks import HarnessBuild
from lorimer.core.wording import suggest
from lorimer.harness.names import HarnessSpec, load_recipes, normalize_harness_name
from lorimer.harness.recipes.recipe import Recipe
from lorimer.harness.settings import HarnessConfig
from lorimer.harness.whitebox.selection import HarnessSelector
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.space_file import read_space

_MAX_SUGGESTED_NAMES = 20


class HarnessSet(Record):
    """A harness set holds all that defines a run's harnesses. The run stores it, so they cannot change."""

    train: list[str]
    held_out: list[str]
    space: HarnessSpace
    """The levels of which the white-box harnesses are made."""
    recipes: dict[str, Recipe]
    """The recipe of each black-box harness."""
    builds: dict[str, HarnessBuild]
    """The version of each harness, for results."""
    weights: dict[str, int]
    """The shares of the training groups that `harness.weights` gives. Any other harness has 1."""
    targets: list[str]
    """The harnesses in which a series checks a new model before it promotes it."""

    @property
    def has_white_boxes(self) -> bool:
        return any(name not in self.recipes for name in (*self.train, *self.held_out))


def resolve_harnesses(
    settings: HarnessConfig, seed: int, promotion_targets: Sequence[str] | None = None
) -> HarnessSet:
    """Read the files that the settings name, and select any harnesses that they leave open.

    Without `promotion_targets`, every black-box harness is a target.
    """
    space = read_space(settings.space)
    for spec in map(HarnessSpec.parse, settings.named):
        space.check(spec.source)
    train, held_out = _choose_harnesses(settings, space, seed)
    all_names = [*train, *held_out]
    recipes = load_recipes(settings.named)

    weights = {
        _require_among(train, text, "harness.weights", "trained under"): weight
        for text, weight in settings.weights.items()
    }
    if promotion_targets is None:
        targets = list(recipes)
    else:
        targets = [
            _require_among(all_names, text, "promotion.targets", "trained under or held out")
            for text in promotion_targets
        ]
    return HarnessSet(
        train=train,
        held_out=held_out,
        space=space,
        recipes=recipes,
        builds=describe_builds(all_names, recipes),
        weights=weights,
        targets=targets,
    )


def describe_builds(names: Iterable[str], recipes: Mapping[str, Recipe]) -> dict[str, HarnessBuild]:
    """Return the version of each harness. A white-box harness has Lorimer's own."""
    white_box = HarnessBuild(version=f"lorimer {version('lorimer')}")
    builds = {}
    for name in names:
        if name in recipes:
            profile = HarnessSpec.parse(name).profile
            builds[name] = HarnessBuild(version=recipes[name].full_version, profile=profile)
        else:
            builds[name] = white_box
    return builds


def _choose_harnesses(settings: HarnessConfig, space: HarnessSpace, seed: int) -> tuple[list[str], list[str]]:
    """Return the names of the training harnesses, and of the held-out ones."""
    selector = HarnessSelector(space.restrict_levels(settings.levels))
    held_out = None
    if settings.held_out is not None:
        held_out = list(map(normalize_harness_name, settings.held_out))
    if settings.train is None:
        return selector.select(settings.size, settings.subset, seed, held_out)

    train = list(map(normalize_harness_name, settings.train))
    if held_out is None:
        # Whoever brings only agents of their own wants the model for those, and their tasks may need them.
        are_all_own = all(HarnessSpec.parse(text).is_file for text in settings.train)
        held_out = [] if are_all_own else selector.select_held_out(train)
    return train, held_out


def _require_among(names: Sequence[str], text: str, setting: str, role: str) -> str:
    """Return the name of a harness that a setting mentions, or raise InputError if it is not in `names`."""
    name = normalize_harness_name(text)
    if name not in names:
        suggestion = suggest(name, names[:_MAX_SUGGESTED_NAMES])
        raise InputError(f"{setting} names {name}, which is not {role}; {suggestion}")
    return name

"""Which harnesses a config asks for, by name."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

from lorimer.core.errors import InputError
from lorimer.core.records import HarnessBuild, Record
from lorimer.core.wording import suggest
from lorimer.harness.names import HarnessSpec, load_recipes, normalize_harness_name
from lorimer.harness.recipes.recipe import Recipe
from lorimer.harness.settings import HarnessConfig
from lorimer.harness.whitebox.selection import HarnessSelector
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.space_file import read_space


class HarnessSet(Record):
    """A run keeps it, so that its harnesses cannot change under it."""

    train: list[str]
    held_out: list[str]
    space: HarnessSpace
    recipes: dict[str, Recipe]
    builds: dict[str, HarnessBuild]
    weights: dict[str, int]
    targets: list[str]


def resolve_harnesses(wanted: HarnessConfig, seed: int, targets: Sequence[str] | None = None) -> HarnessSet:
    space = read_space(wanted.space)
    for spec in map(HarnessSpec.parse, wanted.named):
        space.check(spec.source)
    selector = HarnessSelector(space.restrict_levels(wanted.levels))
    held_out = None if wanted.held_out is None else list(map(normalize_harness_name, wanted.held_out))
    if wanted.train is None:
        train, held_out = selector.select(wanted.size, wanted.subset, seed, held_out)
    else:
        train = list(map(normalize_harness_name, wanted.train))
        held_out = selector.held_out_beside(train) if held_out is None else held_out
    recipes, everyone = load_recipes(wanted.named), [*train, *held_out]
    weights = {
        _one_of(train, name, "harness.weights", "trained under"): weight
        for name, weight in wanted.weights.items()
    }
    return HarnessSet(
        train=train,
        held_out=held_out,
        space=space,
        recipes=recipes,
        builds=describe_builds(everyone, recipes),
        weights=weights,
        targets=list(recipes)
        if targets is None
        else [_one_of(everyone, name, "promotion.targets", "trained under or held out") for name in targets],
    )


def describe_builds(names: Iterable[str], recipes: Mapping[str, Recipe]) -> dict[str, HarnessBuild]:
    own = HarnessBuild(version=f"lorimer {version('lorimer')}")
    return {
        name: HarnessBuild(version=recipes[name].full_version, profile=HarnessSpec.parse(name).profile)
        if name in recipes
        else own
        for name in names
    }


def _one_of(names: Sequence[str], text: str, key: str, standing: str) -> str:
    if (name := normalize_harness_name(text)) not in names:
        raise InputError(f"{key} names {name}, which is not {standing}; {suggest(name, names[:20])}")
    return name

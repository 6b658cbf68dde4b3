"""Which harnesses a config asks for, by name."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.records import HarnessBuild, Record
from lorimer.core.wording import suggest
from lorimer.harness.names import HarnessSpec, load_recipes, name_of
from lorimer.harness.recipes.recipe import Recipe
from lorimer.harness.whitebox.select import Selector
from lorimer.harness.whitebox.space import Space
from lorimer.harness.whitebox.space_file import read_space


class Roster(Record):
    """A run keeps it, so that its harnesses cannot change under it."""

    train: list[str]
    held_out: list[str]
    space: Space
    recipes: dict[str, Recipe]
    builds: dict[str, HarnessBuild]
    weights: dict[str, int]
    targets: list[str]


def roster_for(config: Config) -> Roster:
    wanted, space = config.harness, read_space(config.harness.space)
    for spec in map(HarnessSpec.parse, wanted.named):
        space.check(spec.source)
    selector = Selector(space.narrowed(wanted.levels))
    held_out = None if wanted.held_out is None else list(map(name_of, wanted.held_out))
    if wanted.train is None:
        train, held_out = selector.select(wanted.size, wanted.subset, config.seed, held_out)
    else:
        train = list(map(name_of, wanted.train))
        held_out = selector.held_out_beside(train) if held_out is None else held_out
    recipes, everyone = load_recipes(wanted.named), [*train, *held_out]
    weights = {
        _one_of(train, name, "harness.weights", "trained under"): weight
        for name, weight in wanted.weights.items()
    }
    targets = config.promotion.targets
    return Roster(
        train=train,
        held_out=held_out,
        space=space,
        recipes=recipes,
        builds=builds_of(everyone, recipes),
        weights=weights,
        targets=list(recipes)
        if targets is None
        else [_one_of(everyone, name, "promotion.targets", "trained under or held out") for name in targets],
    )


def builds_of(names: Iterable[str], recipes: Mapping[str, Recipe]) -> dict[str, HarnessBuild]:
    own = HarnessBuild(version=f"lorimer {version('lorimer')}")
    return {
        name: HarnessBuild(version=recipes[name].full_version, profile=HarnessSpec.parse(name).profile)
        if name in recipes
        else own
        for name in names
    }


def _one_of(names: Sequence[str], text: str, key: str, standing: str) -> str:
    if (name := name_of(text)) not in names:
        raise InputError(f"{key} names {name}, which is not {standing}; {suggest(name, names[:20])}")
    return name

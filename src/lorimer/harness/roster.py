"""Which harnesses a config asks for, by name."""

from lorimer.config import Config
from lorimer.harness.names import HarnessSpec, load_recipes, name_of
from lorimer.harness.recipe import Recipe
from lorimer.harness.select import Selector
from lorimer.harness.space import Space
from lorimer.harness.space_file import read_space
from lorimer.records import Record


class Roster(Record):
    """A run keeps it, so that its harnesses cannot change under it."""

    train: list[str]
    held_out: list[str]
    space: Space
    recipes: dict[str, Recipe]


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
    return Roster(train=train, held_out=held_out, space=space, recipes=load_recipes(wanted.named))

"""This module parses what users may write for a harness: S0T1O2C0W1, codex:compact, or a file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.harness.recipes.recipe import STOCK, Recipe
from lorimer.harness.recipes.recipe_file import BUILT_IN, read_recipe
from lorimer.harness.whitebox.space import HarnessSpace, format_harness_name, parse_levels

_FILE_AND_PROFILE = re.compile(r"(.+\.(?:toml|py))(?::([\w-]+))?", re.IGNORECASE)


@dataclass(frozen=True)
class HarnessSpec:
    """A spec identifies one harness, as a user named it."""

    source: str  # a white-box name, a built-in recipe's name, or the path of a recipe or a Python agent
    profile: str = STOCK

    @classmethod
    def parse(cls, text: str) -> "HarnessSpec":
        """Parse SOURCE or SOURCE:PROFILE, or raise InputError with the names that there are."""
        file_match = _FILE_AND_PROFILE.fullmatch(text.strip())
        if file_match:
            return cls(file_match[1], file_match[2] or STOCK)
        source, _, profile = text.strip().lower().partition(":")
        if source in BUILT_IN:
            return cls(source, profile or STOCK)
        levels = parse_levels(text)
        if levels:
            return cls(format_harness_name(levels))

        close_names = get_close_matches(source, BUILT_IN, n=1)
        guess = f"did you mean {close_names[0]}? " if close_names else ""
        raise InputError(
            f"unknown harness {text!r}: {guess}There are {', '.join(BUILT_IN)}, .toml recipe files, "
            ".py agents, "
            f"and names like S0T1O2C0W1, with one level of each factor ({HarnessSpace().format_levels()})"
        )

    def __str__(self) -> str:
        return self.source if self.profile == STOCK else f"{self.source}:{self.profile}"

    @property
    def is_file(self) -> bool:
        return self.source.lower().endswith((".toml", ".py"))

    @property
    def name(self) -> str:
        """The name that results show. A file's folder is left out, so that a run can be moved."""
        return str(HarnessSpec(Path(self.source).name, self.profile))

    def load_recipe(self) -> Recipe | None:
        """Return the harness's recipe, or None for a white-box harness."""
        path = self.source if self.is_file else BUILT_IN.get(self.source)
        return read_recipe(str(path), self.profile) if path else None


def normalize_harness_name(text: str) -> str:
    """Return the name under which results show a harness."""
    return HarnessSpec.parse(text).name


def find_compact_profile(text: str) -> str | None:
    """Return NAME:compact for a built-in recipe that was named without a profile, and otherwise None."""
    name = text.strip().lower()
    return f"{name}:compact" if name in BUILT_IN else None


def load_recipes(texts: Iterable[str]) -> dict[str, Recipe]:
    """Return the recipes of the black-box harnesses among these, by name."""
    recipes: dict[str, Recipe] = {}
    for spec in map(HarnessSpec.parse, texts):
        recipe = spec.load_recipe()
        if recipe is None:
            continue
        if recipes.setdefault(spec.name, recipe) != recipe:
            raise InputError(f"two different recipe files are called {spec.name}; rename one")
    return recipes

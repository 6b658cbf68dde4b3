"""What users may write for a harness: S0T1O2C0W1, claude-code, codex:compact, or a recipe file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.harness.recipes.recipe import STOCK, Recipe
from lorimer.harness.recipes.recipe_file import BUILT_IN, read_recipe
from lorimer.harness.whitebox.space import HarnessSpace, format_harness_name, parse_levels


@dataclass(frozen=True)
class HarnessSpec:
    """`source` is a white-box name, a built-in recipe's name, or the path of a recipe file."""

    source: str
    profile: str = STOCK

    @classmethod
    def parse(cls, text: str) -> "HarnessSpec":
        if file := re.fullmatch(r"(.+\.toml)(?::([\w-]+))?", text.strip(), re.I):
            return cls(file[1], file[2] or STOCK)
        source, _, profile = text.strip().lower().partition(":")
        if source in BUILT_IN:
            return cls(source, profile or STOCK)
        if levels := parse_levels(text):
            return cls(format_harness_name(levels))
        guess = "".join(f"did you mean {name}? " for name in get_close_matches(source, BUILT_IN, n=1))
        raise InputError(
            f"unknown harness {text!r}: {guess}There are {', '.join(BUILT_IN)}, .toml recipe files, "
            f"and names like S0T1O2C0W1, with one level of each factor ({HarnessSpace().listing()})"
        )

    def __str__(self) -> str:
        return self.source if self.profile == STOCK else f"{self.source}:{self.profile}"

    @property
    def is_file(self) -> bool:
        return self.source.lower().endswith(".toml")

    @property
    def name(self) -> str:
        """As results show it. A file's folder is left out, so that a run can move."""
        return str(HarnessSpec(Path(self.source).name, self.profile))

    def load_recipe(self) -> Recipe | None:
        path = self.source if self.is_file else BUILT_IN.get(self.source)
        return read_recipe(str(path), self.profile) if path else None


def find_compact_profile(text: str) -> str | None:
    """For a built-in harness that was named without a profile."""
    name = text.strip().lower()
    return f"{name}:compact" if name in BUILT_IN else None


def normalize_harness_name(text: str) -> str:
    return HarnessSpec.parse(text).name


def load_recipes(texts: Iterable[str]) -> dict[str, Recipe]:
    """By name. White-box harnesses have none."""
    recipes: dict[str, Recipe] = {}
    for spec in map(HarnessSpec.parse, texts):
        if (recipe := spec.load_recipe()) and recipes.setdefault(spec.name, recipe) != recipe:
            raise InputError(f"two different recipe files are called {spec.name}; rename one")
    return recipes

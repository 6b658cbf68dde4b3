"""A recipe says how to install and start a black-box harness. docs/harnesses.md has the format."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt, ValidationError, field_validator

from lorimer.errors import InputError
from lorimer.harness.fields import Table, checked, with_variables
from lorimer.store.locations import read_file
from lorimer.text import decode, parse_toml, suggest
from lorimer.validation import explain_value, first_problem

STOCK = "stock"
VARIABLES = (
    *("GATEWAY_URL", "EPISODE_KEY", "TASK_FILE", "HARNESS_DIR", "HARNESS_HOME"),
    *("CONTEXT_TOKENS", "REPLY_TOKENS", "COMMAND_MS"),
)


def _inside_home(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"{name!r} must be a relative path inside the harness's home")
    return name


_Package = Annotated[str, checked(r"[^-\s\x00][^\x00]*", "is not a package")]
_Name = Annotated[str, checked(r"[A-Za-z_]\w*", "is not a variable's name")]
_Value = Annotated[str, checked(r"[^\x00]*", "holds a NUL"), with_variables(VARIABLES)]


class Install(Table):
    conda: list[_Package] = Field(default_factory=list)
    npm: list[_Package] = Field(default_factory=list)
    pip: list[_Package] = Field(default_factory=list)

    @property
    def packages(self) -> list[str]:
        return [*self.conda, *self.npm, *self.pip]


class Recipe(Table):
    """One profile of a recipe file."""

    format: Literal[1] = 1
    command: Annotated[str, checked(r"\s*[^\s\x00][^\x00]*", "is not a command")]
    install: Install = Install()
    env: dict[_Name, _Value] = Field(default_factory=dict)
    files: dict[Annotated[str, AfterValidator(_inside_home)], str] = Field(default_factory=dict)
    shell_tool: str | None = None
    finish_command: str | None = None
    memory_mb: PositiveInt = 512
    start_seconds: float = Field(default=300, gt=0, allow_inf_nan=False)

    @field_validator("files")
    @classmethod
    def _files_fit_together(cls, files: dict[str, str]) -> dict[str, str]:
        paths = set(map(PurePosixPath, files))
        if both := paths.intersection(parent for path in paths for parent in path.parents):
            raise ValueError(f"{min(both)} is both a file and a folder")
        return files


def read_recipe(path: str, profile: str) -> Recipe:
    """A profile's tables are merged into the recipe's, and its other keys replace them."""
    values = parse_toml(decode(read_file(path)), path)
    profiles = values.pop("profiles", {})
    if not isinstance(profiles, dict) or not all(isinstance(one, dict) for one in profiles.values()):
        raise InputError(f"{path}: profiles: write each as a section, like [profiles.compact]")
    profiles = {STOCK: {}} | profiles
    if profile not in profiles:
        raise InputError(
            f"{PurePosixPath(path).name} has no profile {profile!r}; {suggest(profile, profiles)}"
        )
    for key, value in profiles[profile].items():
        merges = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if merges else value
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        key, first = first_problem(error)
        raise InputError(f"{path}: {key}: {_explain(first)}") from error


def _explain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        table = Install if len(problem["loc"]) > 1 else Recipe
        return f"unknown key; {suggest(problem['loc'][-1], table.model_fields)}"
    return explain_value(problem)

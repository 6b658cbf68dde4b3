"""This module describes the config's keys from their models: as a JSON Schema, and as the docs' tables.

`python -m lorimer.config.schema PAGE...` regenerates the tables in those pages. `make docs` runs it.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from lorimer.cluster.settings import Role, Toleration, Volume
from lorimer.config.whole import Config

# This matches a marker like `<!-- keys: train engine -->`, with the table that follows it.
_MARKED_TABLE = re.compile(r"^<!-- keys: (.*) -->\n(?:\n?\|.*\n)*", re.M)
_MARKDOWN_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")
_MODELS_BY_PREFIX: dict[str, type[BaseModel]] = {
    "": Config,
    "ROLE.": Role,
    "TOLERATION.": Toleration,
    "VOLUME.": Volume,
}


class _TomlSchemaGenerator(GenerateJsonSchema):
    """This generator leaves out null, which TOML does not have, and titles, which only repeat the keys."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().default_schema(schema)
        default = generated.get("default")
        if default is None or isinstance(default, dict):
            generated.pop("default", None)
        return generated

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_TomlSchemaGenerator)
    for model in (schema, *schema["$defs"].values()):
        for key in model.get("properties", {}).values():
            if "description" in key:  # An editor cannot follow the docs' links.
                key["description"] = _MARKDOWN_LINK.sub(r"\1", _join_lines(key["description"]))
    return {"$schema": _TomlSchemaGenerator.schema_dialect, **schema, "title": "A Lorimer config"}


def format_json_schema() -> str:
    return json.dumps(build_json_schema(), indent=1) + "\n"


def regenerate_tables(page: str) -> str:
    """Put the table of those sections' keys after each `<!-- keys: SECTION... -->`. `.` is the top level."""
    fields: dict[str, FieldInfo] = {}
    for prefix, model in _MODELS_BY_PREFIX.items():
        fields.update(_list_fields(model, prefix))

    def build_table(marker: re.Match[str]) -> str:
        keys = [key for section in marker[1].split() for key in fields if _get_section(key) == section]
        rows = "".join(_format_row(key, fields[key]) for key in keys)
        return f"<!-- keys: {marker[1]} -->\n\n| key | default | meaning |\n|---|---|---|\n{rows}"

    return _MARKED_TABLE.sub(build_table, page)


def _get_section(key: str) -> str:
    return key.partition(".")[0] if "." in key else "."


def _list_fields(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _list_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _format_row(key: str, field: FieldInfo) -> str:
    """Format one key. Its docstring may end in `Default: WORDS.`, where the value alone says too little."""
    if not field.description:
        raise ValueError(f"{key} has no docstring")
    meaning, _, described_default = _join_lines(field.description).partition(" Default: ")
    default = described_default.removesuffix(".") or _format_default(field)
    return f"| `{key}` | {default} | {meaning} |\n"


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}):
        return "none"
    if isinstance(value, str):
        return f'`"{value}"`'
    return json.dumps(value).replace("e-0", "e-")


def _join_lines(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        file.write_text(regenerate_tables(file.read_text()))

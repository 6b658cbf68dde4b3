"""The config's keys as their models describe them: a JSON Schema, and the docs' tables."""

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

_TABLE = re.compile(r"^<!-- keys: (.*) -->\n(?:\n?\|.*\n)*", re.M)
_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")
_MODELS: dict[str, type[BaseModel]] = {
    "": Config,
    "ROLE.": Role,
    "TOLERATION.": Toleration,
    "VOLUME.": Volume,
}


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and an editor cannot follow the docs' links."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        found = super().default_schema(schema)
        if found.get("default") is None or isinstance(found["default"], dict):
            found.pop("default", None)
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_ForToml)
    for model in (schema, *schema["$defs"].values()):
        for key in model.get("properties", {}).values():
            if "description" in key:
                key["description"] = _LINK.sub(r"\1", " ".join(key["description"].split()))
    return {"$schema": _ForToml.schema_dialect, **schema, "title": "A Lorimer config"}


def with_tables(page: str) -> str:
    """Each `<!-- keys: SECTION... -->` is followed by those sections' table. `.` is the top level."""
    fields = dict(field for prefix, model in _MODELS.items() for field in _fields(model, prefix))

    def table(found: re.Match[str]) -> str:
        keys = [key for name in found[1].split() for key in fields if _section_of(key) == name]
        rows = "".join(_row(key, fields[key]) for key in keys)
        return f"<!-- keys: {found[1]} -->\n\n| key | default | meaning |\n|---|---|---|\n{rows}"

    return _TABLE.sub(table, page)


def _section_of(key: str) -> str:
    return key.partition(".")[0] if "." in key else "."


def _fields(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _row(key: str, field: FieldInfo) -> str:
    """A description may end in `Default: WORDS.`, where the value alone would say too little."""
    if not field.description:
        raise ValueError(f"{key} has no docstring")
    meaning, _, default = " ".join(field.description.split()).partition(" Default: ")
    return f"| `{key}` | {default.removesuffix('.') or _default(field)} | {meaning} |\n"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}):
        return "none"
    return f'`"{value}"`' if isinstance(value, str) else json.dumps(value).replace("e-0", "e-")


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        file.write_text(with_tables(file.read_text()))

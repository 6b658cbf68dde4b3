"""Agent Skills: folders that each hold a SKILL.md, whose front matter has a name and a description."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from shlex import quote
from xml.sax.saxutils import escape

import yaml

from lorimer.sandbox.protocol import Sandbox

_READ_SECONDS = 60
_READ_BYTES = 4 << 20
_LONGEST_DESCRIPTION = 1024  # as in the Agent Skills specification
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)
_ONE_LINE_FIELD = re.compile(r"^(name|description): +(.*)", re.MULTILINE)
# Prints each skill's path and the start of its text, with bash's builtins alone.
# The first NUL sets them apart from whatever the shell has printed as it started.
_PRINT_SKILLS = """printf '\\0' && for path in "$PWD"/*/SKILL.md; do
    [[ -f $path ]] || continue
    text=; read -r -N 8000 text <"$path"; printf '%s\\0%s\\0' "$path" "$text"
done 2>/dev/null"""


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    path: PurePosixPath  # of its SKILL.md, in the sandbox


async def read_skills(sandbox: Sandbox, folder: str) -> list[Skill]:
    """As in Harbor, a folder that is not there holds no skills."""
    result = await sandbox.run(f"cd -- {quote(folder)} && {_PRINT_SKILLS}", _READ_SECONDS, _READ_BYTES)
    fields = result.output.split("\0")[1:]
    return [_skill(PurePosixPath(path), text) for path, text in zip(fields[::2], fields[1::2], strict=False)]


def _skill(path: PurePosixPath, text: str) -> Skill:
    """A skill without readable front matter is still listed, under its folder's name."""
    found = _FRONT_MATTER.match(text)
    front_matter = found[1] if found else ""
    try:
        # This loader reads every value as text, so a skill may be called `no` or `2024`.
        values = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        # Authors often leave a description that holds a colon unquoted, which YAML does not allow.
        values = dict(_ONE_LINE_FIELD.findall(front_matter))
    entries = values.items() if isinstance(values, dict) else ()
    texts = {key: " ".join(value.split()) for key, value in entries if isinstance(value, str)}
    description = texts.get("description", "")[:_LONGEST_DESCRIPTION]
    return Skill(texts.get("name") or path.parent.name, description, path)


def skills_note(skills: Sequence[Skill]) -> str:
    """List the skills for a model, in the form that the specification suggests."""
    if not skills:
        return ""
    entries = [
        f"<skill><name>{escape(skill.name)}</name><description>{escape(skill.description)}</description>"
        f"<location>{escape(str(skill.path))}</location></skill>"
        for skill in skills
    ]
    advice = "To use a skill, read the file at its location and follow it."
    return "\n".join([advice, "<available_skills>", *entries, "</available_skills>"])

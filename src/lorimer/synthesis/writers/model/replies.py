"""From a model's reply to files. Nothing in a reply is trusted."""

import re
from itertools import takewhile
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.curriculum.actions import Action
from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.docker.syntax import iter_instructions
from lorimer.tasks.files.contents import hash_task, write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.scripts import strip_header
from lorimer.tasks.task import Task

END = "=== END ==="
_HEADER = re.compile(r"^=== *(FILE|DELETE|END)\b:?(.*)=== *$\n?", re.M)
_FENCED = re.compile(r"\A```\w*\n(.*\n)```\n\Z", re.S)
_NAME = r"(?!(?:\.\.?|__pycache__|__MACOSX|\.DS_Store|Thumbs\.db)(?:/|\Z))[\w .,+=@-]{1,100}"
# Not task.toml or a compose file, which decide what a sandbox allows.
_WRITABLE = re.compile(
    rf"(steps/{_NAME}/)?(instruction\.md|(environment|solution|tests|workdir)(/{_NAME}){{1,8}})"
)
_COMPOSE_FILE = re.compile(r"(environment|(steps/[^/]+/)?tests)/[^/]*compose\.y[^/]*ml")
_VERIFIERS_DOCKERFILE = re.compile(r"(steps/[^/]+/)?tests/Dockerfile")
_MOST_FILES = 100
_PARTS = ("environment", "solution", "tests", "steps")


def is_writable(name: str) -> bool:
    return bool(_WRITABLE.fullmatch(name)) and not _COMPOSE_FILE.fullmatch(name)


def read_reply(text: str) -> dict[str, str | None]:
    """None deletes a file. Raises TaskError with what to tell the model."""
    _, *pieces = _HEADER.split(text.replace("\r\n", "\n"))
    files: dict[str, str | None] = {}
    for kind, name, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if kind == "END":
            if len(files) > _MOST_FILES:
                raise TaskError(f"the reply has over {_MOST_FILES} files")
            return files
        if not is_writable(name := name.strip(" ").removeprefix("./")):
            allowed = "instruction.md, and plain paths inside environment/, solution/ and tests/"
            raise TaskError(f"the reply may not write {name[:100]!r}: only {allowed}")
        body = body.rstrip("\n") + "\n" if body.strip() else ""
        files[name] = None if kind == "DELETE" else _FENCED.sub(r"\1", body)
    raise TaskError(
        f"the reply does not end with {END}" if files else "the reply has no === FILE path === line"
    )


def apply_reply(files: dict[str, str | None], seed: Task, action: Action, folder: Path) -> None:
    """To `folder`, a copy of the seed. Raises TaskError with what to tell the model."""
    for part in ("instruction.md", "solution/", "tests/"):
        if not any(re.match(rf"(steps/[^/]+/)?{part}", name) and text for name, text in files.items()):
            raise TaskError(f"the reply has no {part}; the instruction, solution and tests change together")
    for name, text in files.items():
        try:
            if (folder / name).parent.resolve() != (folder.resolve() / name).parent:
                raise TaskError(f"the reply may not write {name} through a link")
            (folder / name).unlink(missing_ok=True) if text is None else write_texts(folder, {name: text})
        except OSError as error:
            raise TaskError(f"{name} cannot be written: {error.strerror}") from error
        if text and _is_dockerfile(name, seed):
            _check_dockerfile(read_text(folder / name), seed.folder / name)
    draft = load_task(folder)
    changed = {part for part in _PARTS if hash_task(folder / part) != hash_task(seed.folder / part)}
    if draft.instruction == seed.instruction or not changed:
        raise TaskError("the task is as it was; its instruction and its files must change")
    if action.change == "reduce" and changed.isdisjoint({"environment", "steps"}):
        raise TaskError("an easier task must change environment/ too")
    scripts = {
        name: strip_header(text) for name, text in files.items() if text and name.endswith((".py", ".sh"))
    }
    for name, text in files.items():
        own = strip_header(text or "")
        twins = [other for other, body in scripts.items() if "environment/" not in other and body == own]
        if own and twins and name.startswith("environment/"):
            raise TaskError(f"{name} puts {twins[0]} into the image, where the agent could read it")


def runs_new_commands(draft: Task, seed: Task) -> bool:
    """Whether building it or its separate verifiers would run anything that its seed's builds do not."""
    pairs = zip([draft, *draft.verifiers], [seed, *seed.verifiers], strict=True)
    return any(_builds_anew(new, old) for new, old in pairs)


def _builds_anew(draft: Task, seed: Task) -> bool:
    if draft.sidecars:
        return hash_task(draft.build_context) != hash_task(seed.build_context)
    if draft.is_verifier and draft.image:
        return False
    new = plan_build(read_dockerfile(draft), draft.build_context, ())
    old = plan_build(read_dockerfile(seed), seed.build_context, ())
    return new.digest != old.digest and any(keyword == "RUN" for keyword, _ in iter_instructions(new.built))


def _is_dockerfile(name: str, seed: Task) -> bool:
    if name == "environment/Dockerfile" or (seed.verifiers and _VERIFIERS_DOCKERFILE.fullmatch(name)):
        return True
    others = [sidecar.dockerfile for one in (seed, *seed.verifiers) for sidecar in one.sidecars]
    return (seed.folder / name).resolve() in others


def _check_dockerfile(text: str, original: Path) -> None:
    """A model chooses no image, and gets nothing from a build but what a plain RUN gives."""
    before = set(iter_instructions(read_text(original))) if original.is_file() else set()
    for keyword, rest in [line for line in iter_instructions(text) if line not in before]:
        flags = [
            word.partition("=")[0] for word in takewhile(lambda word: word.startswith("--"), rest.split())
        ]
        if keyword in ("FROM", "ADD", "ARG", "ONBUILD") or set(flags) - {"--chmod", "--chown"}:
            raise TaskError(f"the Dockerfile may not gain the line `{keyword} {rest[:100]}`")
    if re.search(r"^[^\S\n]*#\s*(syntax|escape)\s*=", text, re.I | re.M):
        raise TaskError("the Dockerfile may not have a syntax or escape directive")

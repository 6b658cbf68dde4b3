"""This module turns a writing model's reply into a task's files. Nothing in a reply is trusted.

The message of each TaskError here is sent back to the model, so that it can repair its reply.
"""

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
_CODE_FENCE = re.compile(r"\A```\w*\n(.*\n)```\n\Z", re.S)
_PATH_PART = r"(?!(?:\.\.?|__pycache__|__MACOSX|\.DS_Store|Thumbs\.db)(?:/|\Z))[\w .,+=@-]{1,100}"
_WRITABLE_PATH = re.compile(
    rf"(steps/{_PATH_PART}/)?(instruction\.md|(environment|solution|tests|workdir)(/{_PATH_PART}){{1,8}})"
)
_COMPOSE_FILE = re.compile(r"(environment|(steps/[^/]+/)?tests)/[^/]*compose\.y[^/]*ml")
_VERIFIER_DOCKERFILE = re.compile(r"(steps/[^/]+/)?tests/Dockerfile")
_PARSER_DIRECTIVE = re.compile(r"^[^\S\n]*#\s*(syntax|escape)\s*=", re.I | re.M)
_FORBIDDEN_KEYWORDS = ("FROM", "ADD", "ARG", "ONBUILD")
_ALLOWED_FLAGS = {"--chmod", "--chown"}
_MAX_FILES = 100
_TASK_FOLDERS = ("environment", "solution", "tests", "steps")

# A reply gives the new text of each path. None deletes the file.
FileEdits = dict[str, str | None]


def is_writable(name: str) -> bool:
    """Return whether a model may write this path of a task.

    It may not write task.toml or a compose file, because those decide what a sandbox allows.
    """
    return bool(_WRITABLE_PATH.fullmatch(name)) and not _COMPOSE_FILE.fullmatch(name)


def read_reply(text: str) -> FileEdits:
    """Return the edits in a reply, or raise TaskError if it is malformed."""
    # After any text before the first header, the pieces are each header's kind and path, and then its body.
    _, *pieces = _HEADER.split(text.replace("\r\n", "\n"))
    edits: FileEdits = {}
    for kind, raw_name, raw_body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if kind == "END":
            if len(edits) > _MAX_FILES:
                raise TaskError(f"the reply has over {_MAX_FILES} files")
            return edits

        name = raw_name.strip(" ").removeprefix("./")
        if not is_writable(name):
            allowed = "instruction.md, and plain paths inside environment/, solution/ and tests/"
            raise TaskError(f"the reply may not write {name[:100]!r}: only {allowed}")
        body = raw_body.rstrip("\n") + "\n" if raw_body.strip() else ""
        edits[name] = None if kind == "DELETE" else _CODE_FENCE.sub(r"\1", body)

    if edits:
        raise TaskError(f"the reply does not end with {END}")
    raise TaskError("the reply has no === FILE path === line")


def apply_reply(edits: FileEdits, parent: Task, action: Action, folder: Path) -> None:
    """Make the edits in `folder`, which holds a copy of `parent`. Raise TaskError if they break a rule."""
    _check_parts_change_together(edits)
    for name, text in edits.items():
        _edit_file(folder, name, text)
        if text and _is_dockerfile(name, parent):
            _check_dockerfile(read_text(folder / name), parent.folder / name)
    _check_task_has_changed(load_task(folder), folder, parent, action)
    _check_scripts_stay_out_of_image(edits)


def _check_parts_change_together(edits: FileEdits) -> None:
    written = [name for name, text in edits.items() if text]
    for part in ("instruction.md", "solution/", "tests/"):
        if not any(re.match(rf"(steps/[^/]+/)?{part}", name) for name in written):
            raise TaskError(f"the reply has no {part}; the instruction, solution and tests change together")


def _edit_file(folder: Path, name: str, text: str | None) -> None:
    path = folder / name
    try:
        if path.parent.resolve() != (folder.resolve() / name).parent:
            raise TaskError(f"the reply may not write {name} through a link")
        if text is None:
            path.unlink(missing_ok=True)
        else:
            write_texts(folder, {name: text})
    except OSError as error:
        raise TaskError(f"{name} cannot be written: {error.strerror}") from error


def _check_task_has_changed(draft: Task, folder: Path, parent: Task, action: Action) -> None:
    changed = {part for part in _TASK_FOLDERS if hash_task(folder / part) != hash_task(parent.folder / part)}
    if draft.instruction == parent.instruction or not changed:
        raise TaskError("the task is as it was; its instruction and its files must change")
    if action.change == "reduce" and changed.isdisjoint({"environment", "steps"}):
        raise TaskError("an easier task must change environment/ too")


def _check_scripts_stay_out_of_image(edits: FileEdits) -> None:
    """Refuse a file in environment/ that is a copy of one of the reply's scripts from elsewhere."""
    bodies = {name: strip_header(text or "") for name, text in edits.items()}
    hidden_scripts = [name for name in bodies if name.endswith((".py", ".sh")) and "environment/" not in name]
    for name, body in bodies.items():
        if not (body and name.startswith("environment/")):
            continue
        for script in hidden_scripts:
            if bodies[script] == body:
                raise TaskError(f"{name} puts {script} into the image, where the agent could read it")


def _is_dockerfile(name: str, parent: Task) -> bool:
    """Return whether this path builds an image: the agent's, a separate verifier's or a sidecar's."""
    if name == "environment/Dockerfile":
        return True
    if parent.verifiers and _VERIFIER_DOCKERFILE.fullmatch(name):
        return True
    sidecars = [sidecar for task in (parent, *parent.verifiers) for sidecar in task.sidecars]
    return (parent.folder / name).resolve() in [sidecar.dockerfile for sidecar in sidecars]


def _check_dockerfile(text: str, original: Path) -> None:
    """Refuse new lines that would let a model choose an image, or get more from a build than a plain RUN."""
    original_lines = set(iter_instructions(read_text(original))) if original.is_file() else set()
    new_lines = [line for line in iter_instructions(text) if line not in original_lines]
    for keyword, arguments in new_lines:
        options = takewhile(lambda word: word.startswith("--"), arguments.split())
        flags = {option.partition("=")[0] for option in options}
        if keyword in _FORBIDDEN_KEYWORDS or flags - _ALLOWED_FLAGS:
            raise TaskError(f"the Dockerfile may not gain the line `{keyword} {arguments[:100]}`")
    if _PARSER_DIRECTIVE.search(text):
        raise TaskError("the Dockerfile may not have a syntax or escape directive")


def runs_new_commands(draft: Task, parent: Task) -> bool:
    """Return whether building a draft, or its separate verifiers, runs anything that its parent's did not."""
    pairs = zip([draft, *draft.verifiers], [parent, *parent.verifiers], strict=True)
    return any(_needs_new_build(new, old) for new, old in pairs)


def _needs_new_build(draft: Task, parent: Task) -> bool:
    if draft.sidecars:
        return hash_task(draft.build_context) != hash_task(parent.build_context)
    if draft.is_verifier and draft.image:
        return False
    new_plan = plan_build(read_dockerfile(draft), draft.build_context, ())
    old_plan = plan_build(read_dockerfile(parent), parent.build_context, ())
    if new_plan.digest == old_plan.digest:
        return False
    return any(keyword == "RUN" for keyword, _ in iter_instructions(new_plan.built))

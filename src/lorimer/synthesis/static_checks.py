"""What the gate can tell without running a task."""

import re
from collections.abc import Iterator
from pathlib import Path

from lorimer import input_limits
from lorimer.errors import TaskError
from lorimer.tasks.build_plan import read_by
from lorimer.tasks.dockerfile import instructions
from lorimer.tasks.dockerignore import read_ignore_rules
from lorimer.tasks.folders import task_entries
from lorimer.tasks.harbor import Task
from lorimer.tasks.lineage import lineage_of
from lorimer.tasks.scripts import body_of
from lorimer.text import read_text

_LONGEST_SCRIPT_BYTES = 1 << 20
# A shorter script could be quoted by chance, as in a README.
_TELLING_LENGTH = 60
_RESERVED = re.compile(r"""["']?/(tests|solution|logs/verifier)(/|["'\]]|$)""")


def static_problems(task: Task) -> list[str]:
    """Links and special files were refused as the task was loaded."""
    lineage_of(task.folder)
    files = [path for path in task_entries(task.folder) if path.is_file()]
    megabytes = sum(path.stat().st_size for path in files) >> 20
    if len(files) > input_limits.GATE_FILES or megabytes > input_limits.GATE_MEGABYTES:
        most = f"{input_limits.GATE_FILES:,} files and {input_limits.GATE_MEGABYTES:,} MB"
        return [f"it has {len(files):,} files and {megabytes:,} MB, and a task may have {most}"]
    names = [str(path.relative_to(task.folder)) for path in files]
    unsafe = [
        f"the name {name!r} holds a control character" for name in names if re.search(r"[\x00-\x1f]", name)
    ]
    return [*unsafe, *_leaks(task)][:3]


def _leaks(task: Task) -> Iterator[str]:
    secrets = {path: _body(path) for path in _secret_files(task)}
    for path in _in_the_image(task):
        seen = _body(path)
        for secret, body in secrets.items():
            if body and (body == seen or (len(body) >= _TELLING_LENGTH and body in seen)):
                leak, source = path.relative_to(task.folder), secret.relative_to(task.folder)
                yield f"{leak} puts {source} into the image, where the agent could read it"
                break
    if (dockerfile := task.folder / "environment/Dockerfile").is_file():
        for keyword, rest in instructions(read_text(dockerfile)):
            if keyword in ("COPY", "ADD") and rest and (found := _RESERVED.match(rest.split()[-1])):
                yield f"the Dockerfile copies into /{found[1]}, which must stay out of the image"


def _secret_files(task: Task) -> list[Path]:
    """Data and helpers may rightly be in the image too."""
    tests = [path for step in task.steps for one in step.tests for path in task_entries(one)]
    scripts = [path for path in tests if re.fullmatch(r"test\.sh|test_.*\.py", path.name)]
    return [path for path in [*(step.oracle for step in task.steps), *scripts] if path.is_file()]


def _in_the_image(task: Task) -> list[Path]:
    context = task.folder / "environment"
    sources = [context]
    if (dockerfile := context / "Dockerfile").is_file():
        try:
            sources = [dockerfile, *read_by(read_text(dockerfile), context)]
        except ValueError as error:
            raise TaskError(f"the Dockerfile is malformed: {error}") from error
    sources += [step.files for step in task.steps if step.files]
    paths = dict.fromkeys(path for source in sources for path in [source, *task_entries(source)])
    ignored = read_ignore_rules(context)
    return [path for path in paths if path.is_file() and not (path.is_relative_to(context) and ignored(path))]


def _body(file: Path) -> str:
    return " ".join(body_of(read_text(file)).split()) if file.stat().st_size <= _LONGEST_SCRIPT_BYTES else ""

"""This module imports Terminal-Bench 1.

Each of its tasks is a folder with task.yaml, a Dockerfile, solution.sh, run-tests.sh and tests/.
"""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit

from lorimer.core.errors import InputError
from lorimer.core.text import read_text
from lorimer.tasks.docker.syntax import iter_instructions
from lorimer.tasks.docker.yaml_file import read_yaml
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import check_entries, is_inside
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.runner import USE_RUNNER, add_test_runner, extract_installations

_NOT_FOR_THE_IMAGE = {"task.yaml", "docker-compose.yaml", "run-tests.sh", "solution.sh", "solution.yaml"}
_IDLE_COMMAND = ["sh", "-c", "sleep infinity"]
_SUPPORTED_KEYS = {"build", "image", "container_name", "environment", "volumes", "command", "working_dir"}
_IGNORED_KEYS = {"stdin_open", "tty", "restart", "expose"}
# This follows Terminal-Bench's pytest parser: every result from the first summary on must be a pass.
_TEST = f"""#!/bin/bash
export TEST_DIR=/tests
{USE_RUNNER}
output=$(bash /tests/run-tests.sh 2>&1)
printf '%s\\n' "$output"
summary=${{output#*short test summary info}}
if [ "$summary" != "$output" ] && grep -q '^PASSED' <<<"$summary" &&
  ! grep -Eq '^(FAILED|ERROR)' <<<"$summary"
then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def list_entries(source: Path) -> Iterator[ImportEntry]:
    """Return an entry for each task of the benchmark's repository, of a folder of tasks, or of one task."""
    if not source.is_dir():
        raise InputError(f"there is no folder {source}")

    # The repository also has task.yaml files in its templates and its own tests.
    task_roots = [source / "tasks", source / "original-tasks"]
    root = next(filter(Path.is_dir, task_roots), source).resolve()
    if (root / "task.yaml").is_file():
        folders = [root]
    else:
        folders = sorted(path.parent for path in root.glob("*/task.yaml"))
    return ((folder.name, partial(_TerminalBenchFolder, folder)) for folder in folders)


@dataclass(frozen=True)
class _TerminalBenchFolder:
    source: Path

    def write(self, benchmark: str, folder: Path) -> None:
        source = self.source
        check_entries(source)
        task = read_yaml(source / "task.yaml")
        service = self._read_service()
        parser = task.get("parser_name", "pytest")
        if parser != "pytest":
            raise ValueError(f"its results are read by {parser}, not pytest")

        build = _read_build(service)
        context = source / build.get("context", ".")
        dockerfile_path = context / build.get("dockerfile", "Dockerfile")
        if not (is_inside(context, source) and is_inside(dockerfile_path, source)):
            raise ValueError("its build context is outside it")
        dockerfile = read_text(dockerfile_path)
        installations = extract_installations(read_text(source / "run-tests.sh"))

        # Its tests stay out of the image, unless the Dockerfile names them.
        hidden = _NOT_FOR_THE_IMAGE if _copies_tests(dockerfile) else _NOT_FOR_THE_IMAGE | {"tests"}
        shutil.copytree(
            context,
            folder / "environment",
            symlinks=True,
            ignore=lambda parent, _: hidden if Path(parent) == source else (),
        )
        if (source / "tests").is_dir():
            shutil.copytree(source / "tests", folder / "tests", symlinks=True)

        texts = {
            "task.toml": tomlkit.dumps(_build_task_file(task, service, benchmark)),
            "instruction.md": task["instruction"].strip() + "\n",
            "environment/Dockerfile": add_test_runner(dockerfile, installations),
            "tests/run-tests.sh": installations.script,
            "tests/test.sh": _TEST,
        }
        # A task with solution.yaml instead gets no oracle, because that file holds keystrokes for a terminal.
        if (source / "solution.sh").is_file():
            texts["solution/solve.sh"] = f"#!/bin/bash\n{read_text(source / 'solution.sh')}"
        write_texts(folder, texts)
        load_task(folder)

    def _read_service(self) -> dict[str, Any]:
        """Return the compose file's only service. Raise ValueError if it is more than one idle container."""
        file = self.source / "docker-compose.yaml"
        services = read_yaml(file)["services"] if file.is_file() else {"client": {}}
        if len(services) > 1:
            raise ValueError(f"it runs several containers: {', '.join(services)}")
        (service,) = services.values()

        needs = sorted(service.keys() - _SUPPORTED_KEYS - _IGNORED_KEYS)
        needs += [f"the volume {item}" for item in service.get("volumes", ()) if "T_BENCH" not in str(item)]
        if service.get("command", _IDLE_COMMAND) != _IDLE_COMMAND:
            needs.append("a command of its own")
        if _read_build(service).get("args"):
            needs.append("build arguments")
        if needs:
            raise ValueError(f"its compose file asks for {', '.join(needs)}, which no sandbox gives")
        return dict(service)


def _read_build(service: dict[str, Any]) -> dict[str, Any]:
    build = service.get("build", {})
    return {"context": build} if isinstance(build, str) else dict(build)


def _copies_tests(dockerfile: str) -> bool:
    for keyword, arguments in iter_instructions(dockerfile):
        sources = arguments.split()[:-1] if keyword in ("COPY", "ADD") else []
        if any(re.match(r"\W*tests\b", source) for source in sources):
            return True
    return False


def _build_task_file(task: dict[str, Any], service: dict[str, Any], benchmark: str) -> dict[str, Any]:
    variables = service.get("environment", ())
    if not isinstance(variables, dict):
        assignments = [line.partition("=") for line in variables]
        variables = {name: value for name, _, value in assignments}
    env = {name: str(value) for name, value in variables.items() if name != "TEST_DIR"}

    environment: dict[str, Any] = {"env": env}
    if service.get("working_dir"):
        environment["workdir"] = service["working_dir"]
    metadata = {key: task[key] for key in ("author_name", "difficulty", "category", "tags") if task.get(key)}
    return {
        "schema_version": "1.4",
        "metadata": {"benchmark": benchmark, **metadata},
        "agent": {"timeout_sec": task.get("max_agent_timeout_sec") or 360},
        "verifier": {"timeout_sec": task.get("max_test_timeout_sec") or 60},
        "environment": environment,
    }

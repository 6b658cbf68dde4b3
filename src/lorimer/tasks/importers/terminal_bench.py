"""Terminal-Bench 1: folders with task.yaml, a Dockerfile, solution.sh, run-tests.sh and tests/."""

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
from lorimer.tasks.importers.problem import Entry
from lorimer.tasks.importers.runner import USE_RUNNER, setup_of, with_runner

_NOT_FOR_THE_IMAGE = {"task.yaml", "docker-compose.yaml", "run-tests.sh", "solution.sh", "solution.yaml"}
_IDLE = ["sh", "-c", "sleep infinity"]
_HONOURED = {"build", "image", "container_name", "environment", "volumes", "command", "working_dir"}
_WITHOUT_EFFECT = {"stdin_open", "tty", "restart", "expose"}
# As its pytest parser has it: every result passed, from the first summary on.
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


def entries(source: Path) -> Iterator[Entry]:
    if not source.is_dir():
        raise InputError(f"there is no folder {source}")
    # The repository also has task.yaml files in its templates and its own tests.
    root = next(
        (source / name for name in ("tasks", "original-tasks") if (source / name).is_dir()), source
    ).resolve()
    folders = (
        [root] if (root / "task.yaml").is_file() else sorted(path.parent for path in root.glob("*/task.yaml"))
    )
    return ((folder.name, partial(_Folder, folder)) for folder in folders)


@dataclass(frozen=True)
class _Folder:
    source: Path

    def write(self, benchmark: str, folder: Path) -> None:
        check_entries(self.source)
        source, task, client = self.source, read_yaml(self.source / "task.yaml"), self._client()
        if (parser := task.get("parser_name", "pytest")) != "pytest":
            raise ValueError(f"its results are read by {parser}, not pytest")
        build = _build_of(client)
        context = source / build.get("context", ".")
        dockerfile = context / build.get("dockerfile", "Dockerfile")
        if not (is_inside(context, source) and is_inside(dockerfile, source)):
            raise ValueError("its build context is outside it")
        text, setup = read_text(dockerfile), setup_of(read_text(source / "run-tests.sh"))
        # Its tests stay out of the image, unless the Dockerfile names them.
        hidden = _NOT_FOR_THE_IMAGE | (set() if _copies_tests(text) else {"tests"})
        shutil.copytree(
            context,
            folder / "environment",
            symlinks=True,
            ignore=lambda at, _: hidden if Path(at) == source else (),
        )
        if (source / "tests").is_dir():
            shutil.copytree(source / "tests", folder / "tests", symlinks=True)
        texts = {
            "task.toml": tomlkit.dumps(_description(task, client, benchmark)),
            "instruction.md": task["instruction"].strip() + "\n",
            "environment/Dockerfile": with_runner(text, setup),
            "tests/run-tests.sh": setup.script,
            "tests/test.sh": _TEST,
        }
        # solution.yaml is keystrokes for a terminal, so such a task has no oracle here.
        if (source / "solution.sh").is_file():
            texts["solution/solve.sh"] = f"#!/bin/bash\n{read_text(source / 'solution.sh')}"
        write_texts(folder, texts)
        load_task(folder)

    def _client(self) -> dict[str, Any]:
        file = self.source / "docker-compose.yaml"
        services = read_yaml(file)["services"] if file.is_file() else {"client": {}}
        if len(services) > 1:
            raise ValueError(f"it runs several containers: {', '.join(services)}")
        (client,) = services.values()
        needs = sorted(client.keys() - _HONOURED - _WITHOUT_EFFECT)
        needs += [f"the volume {one}" for one in client.get("volumes", ()) if "T_BENCH" not in str(one)]
        needs += ["a command of its own"] if client.get("command", _IDLE) != _IDLE else []
        needs += ["build arguments"] if _build_of(client).get("args") else []
        if needs:
            raise ValueError(f"its compose file asks for {', '.join(needs)}, which no sandbox gives")
        return dict(client)


def _build_of(client: dict[str, Any]) -> dict[str, Any]:
    build = client.get("build", {})
    return {"context": build} if isinstance(build, str) else dict(build)


def _copies_tests(dockerfile: str) -> bool:
    copies = [
        rest.split()[:-1] for keyword, rest in iter_instructions(dockerfile) if keyword in ("COPY", "ADD")
    ]
    return any(re.match(r"\W*tests\b", source) for sources in copies for source in sources)


def _description(task: dict[str, Any], client: dict[str, Any], benchmark: str) -> dict[str, Any]:
    declared = client.get("environment", ())
    pairs = declared.items() if isinstance(declared, dict) else (one.partition("=")[::2] for one in declared)
    environment: dict[str, Any] = {"env": {name: str(value) for name, value in pairs if name != "TEST_DIR"}}
    if workdir := client.get("working_dir"):
        environment["workdir"] = workdir
    facts = {name: task[name] for name in ("author_name", "difficulty", "category", "tags") if task.get(name)}
    return {
        "schema_version": "1.4",
        "metadata": {"benchmark": benchmark, **facts},
        "agent": {"timeout_sec": task.get("max_agent_timeout_sec") or 360},
        "verifier": {"timeout_sec": task.get("max_test_timeout_sec") or 60},
        "environment": environment,
    }

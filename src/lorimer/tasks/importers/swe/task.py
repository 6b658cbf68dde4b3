"""Writing a row as a Harbor task.

The task names the published image and builds nothing: its one step has a setup.sh, which readies the
repository as each episode starts. As in the data sets' own harnesses, the tests run in a fresh container that
gets only the agent's diff.
"""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tomlkit

from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.importers.git.roles import HOOK_FILES
from lorimer.tasks.importers.problem import Entry
from lorimer.tasks.importers.rows import Row, entries_of
from lorimer.tasks.importers.shell_scripts import applying, grading_script
from lorimer.tasks.importers.swe.instance import END, FOLDER, Instance, files_in, tests_in
from lorimer.tasks.importers.swe.pull_requests import read_pull_request
from lorimer.tasks.importers.swe.smith import is_smith, read_bug

_HERE = Path(__file__).parent
_STEP = "fix"
_TEXT_COLUMNS = ("instance_id", "repo", "base_commit", "problem_statement", "patch", "test_patch")
_SECONDS = 1800
_MEMORY_MB = 4096
_PATH = (
    "/opt/miniconda3/envs/testbed/bin:/opt/conda/envs/testbed/bin:/opt/miniconda3/bin:/opt/conda/bin:"
    "/root/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)
# The test scripts install the project again, and have no network. pip reads this 0 as --no-build-isolation.
_OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "UV_OFFLINE": "1", "UV_NO_SYNC": "1"}
_COLLECT = (
    f"cd {FOLDER} && git add --all && "
    "git diff-index --cached --binary refs/lorimer/start > /logs/artifacts/changes.patch"
)
_TEST_PATHS = ("test/*", "tests/*", "*/tests/*", *HOOK_FILES, *(f"*/{name}" for name in HOOK_FILES))


def entries(source: Path) -> Iterator[Entry]:
    return entries_of(source, lambda row, _: str(row["instance_id"]), _task_of)


def _task_of(row: Row) -> "_Task":
    for column in _TEXT_COLUMNS:
        if not isinstance(row.get(column, ""), str):
            raise ValueError(f"its {column} is not text")
    if not re.fullmatch("[0-9a-fA-F]*", row.get("base_commit", "")):
        raise ValueError(f"its base_commit {row['base_commit'][:80]!r} is not the hash of a commit")
    if not row["problem_statement"].strip():
        raise ValueError("its problem_statement is empty")
    if not tests_in(row, "FAIL_TO_PASS"):
        raise ValueError("its FAIL_TO_PASS is empty")
    instance = read_bug(row) if is_smith(row) else read_pull_request(row)
    if not re.fullmatch(r"\w[\w./:@-]*", instance.image):
        raise ValueError(f"{instance.image!r} is not the name of an image")
    return _Task(row, instance)


@dataclass(frozen=True)
class _Task:
    row: Row
    instance: Instance

    def write(self, benchmark: str, folder: Path) -> None:
        row = self.row
        wanted = {column: tests_in(row, column) for column in ("FAIL_TO_PASS", "PASS_TO_PASS")}
        texts = {
            "task.toml": tomlkit.dumps(self._settings()),
            f"steps/{_STEP}/instruction.md": self._instruction(),
            f"steps/{_STEP}/workdir/setup.sh": self._setup_script(),
            "tests/test.sh": self._test_script(),
            "tests/eval.sh": self._eval_script(),
            "tests/read_log.py": (_HERE / "read_log.py").read_text(),
            "tests/wanted.json": json.dumps({"log_format": self.instance.log_format, **wanted}, indent=1),
        }
        if row.get("patch"):
            options = "--reverse" if self.instance.patch_adds_bug else ""
            texts[f"steps/{_STEP}/solution/solve.sh"] = applying(row["patch"].encode(), FOLDER, options)
        write_texts(folder, texts)

    def _settings(self) -> dict[str, object]:
        instance = self.instance
        metadata = {
            "id": self.row["instance_id"],
            "repository": self.row["repo"],
            "benchmark" if instance.is_benchmark else "data_set": instance.data_set,
            "tags": ["python"],
            "keeps_processes": False,
        }
        return {
            "schema_version": "1.4",
            "metadata": metadata,
            "agent": {"timeout_sec": _SECONDS},
            "verifier": {
                "timeout_sec": _SECONDS,
                "environment_mode": "separate",
                "env": _OFFLINE,
                "collect": [{"command": _COLLECT, "timeout_sec": 300}],
            },
            "environment": {
                "docker_image": instance.image,
                "workdir": FOLDER,
                "network_mode": "no-network",
                "memory_mb": _MEMORY_MB,
                "build_timeout_sec": _SECONDS,
                "env": {"PATH": _PATH},
            },
            "steps": [{"name": _STEP}],
        }

    def _instruction(self) -> str:
        parts = [f"Resolve this issue in the repository at {FOLDER}.", self.row["problem_statement"].strip()]
        if interface := str(self.row.get("interface", "")).strip():
            parts.append(f"The tests rely on this interface:\n\n{interface}")
        parts.append(
            "Hidden tests will check your work. Leave the existing tests and their configuration as they are."
        )
        return "\n\n".join(parts).replace("\r\n", "\n").replace("\0", "") + "\n"

    def _preparation(self) -> str:
        """Return the commands that turn the image's tree into the one that the agent starts from."""
        if not self.instance.patch_adds_bug:
            return ":"
        lines = applying(self.row["patch"].encode(), FOLDER).partition("\n")[2]
        lines += '[[ $? = 0 ]] || { echo "The bug could not be put into the image."; exit 1; }\n'
        # Compiled files would show the code as it was without the bug.
        lines += "find . -name site-packages -prune -o -name __pycache__ -prune -exec rm -rf {} +\n"
        return lines + f"rm -f -- {shlex.join(self.instance.hidden_files)}"

    def _setup_script(self) -> str:
        lines = [
            "#!/bin/bash",
            "set -e",
            f"cd {FOLDER}",
            "# This script has taken the place of any setup.sh of the repository's own.",
            "rm setup.sh",
            "git checkout --quiet -- setup.sh 2>/dev/null || true",
            self._preparation(),
            (_HERE / "setup.sh").read_text(),
        ]
        return "\n".join(lines)

    def _test_script(self) -> str:
        # The agent's changes to tests and their configuration are dropped, unless the real fix has such.
        fixed = files_in(self.row.get("patch", ""))
        left_out = [one for one in _TEST_PATHS if not any(fnmatchcase(path, one) for path in fixed)]
        settings = [
            "# The reward is 1 if the tests in wanted.json pass with the agent's changes.",
            f"left_out=({shlex.join(left_out)})",
            f"test_files=({shlex.join(self.instance.test_files)})",
            f"\nprepare() {{\n{self._preparation()}\n}}",
        ]
        return grading_script(settings, _HERE / "test.sh")

    def _eval_script(self) -> str:
        """SWE-bench alone also checks the log against the exit status of the test command."""
        script = self.instance.script
        before, found, after = script.rpartition(END)
        if not (found and self.instance.is_benchmark):
            return script
        return f'{before}status=$?\n{END}\necho ">>>>> Test Exit Code: $status"{after}'

"""This module writes a row of a SWE data set as a Harbor task.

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
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.git.roles import HOOK_FILES
from lorimer.tasks.importers.rows import Row, list_row_entries
from lorimer.tasks.importers.shell_scripts import build_patch_script, build_test_script
from lorimer.tasks.importers.swe.instance import (
    END_MARKER,
    REPOSITORY_FOLDER,
    SweInstance,
    list_patched_files,
    read_test_names,
)
from lorimer.tasks.importers.swe.pull_requests import read_pull_request
from lorimer.tasks.importers.swe.smith import is_smith_row, read_bug

_HERE = Path(__file__).parent
_STEP = "fix"
_TEXT_COLUMNS = ("instance_id", "repo", "base_commit", "problem_statement", "patch", "test_patch")
_TIMEOUT_SECONDS = 1800
_MEMORY_MB = 4096
_PATH = (
    "/opt/miniconda3/envs/testbed/bin:/opt/conda/envs/testbed/bin:/opt/miniconda3/bin:/opt/conda/bin:"
    "/root/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)
# The test scripts install the project again, and have no network. pip reads this 0 as --no-build-isolation.
_OFFLINE_ENV = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "UV_OFFLINE": "1", "UV_NO_SYNC": "1"}
_COLLECT_DIFF = (
    f"cd {REPOSITORY_FOLDER} && git add --all && "
    "git diff-index --cached --binary refs/lorimer/start > /logs/artifacts/changes.patch"
)
_TEST_PATHS = ("test/*", "tests/*", "*/tests/*", *HOOK_FILES, *(f"*/{name}" for name in HOOK_FILES))


def list_entries(source: Path) -> Iterator[ImportEntry]:
    return list_row_entries(source, lambda row, _: str(row["instance_id"]), _read_row)


def _read_row(row: Row) -> "_SweTask":
    for column in _TEXT_COLUMNS:
        if not isinstance(row.get(column, ""), str):
            raise ValueError(f"its {column} is not text")
    if not re.fullmatch("[0-9a-fA-F]*", row.get("base_commit", "")):
        raise ValueError(f"its base_commit {row['base_commit'][:80]!r} is not the hash of a commit")
    if not row["problem_statement"].strip():
        raise ValueError("its problem_statement is empty")
    if not read_test_names(row, "FAIL_TO_PASS"):
        raise ValueError("its FAIL_TO_PASS is empty")

    instance = read_bug(row) if is_smith_row(row) else read_pull_request(row)
    if not re.fullmatch(r"\w[\w./:@-]*", instance.image):
        raise ValueError(f"{instance.image!r} is not the name of an image")
    return _SweTask(row, instance)


@dataclass(frozen=True)
class _SweTask:
    row: Row
    instance: SweInstance

    def write(self, benchmark: str, folder: Path) -> None:
        row = self.row
        required_tests = {column: read_test_names(row, column) for column in ("FAIL_TO_PASS", "PASS_TO_PASS")}
        texts = {
            "task.toml": tomlkit.dumps(self._build_task_file()),
            f"steps/{_STEP}/instruction.md": self._build_instruction(),
            f"steps/{_STEP}/workdir/setup.sh": self._build_setup_script(),
            "tests/test.sh": self._build_test_script(),
            "tests/eval.sh": self._build_eval_script(),
            "tests/read_log.py": (_HERE / "read_log.py").read_text(),
            "tests/wanted.json": json.dumps(
                {"log_format": self.instance.log_format, **required_tests}, indent=1
            ),
        }
        if row.get("patch"):
            options = "--reverse" if self.instance.patch_adds_bug else ""
            texts[f"steps/{_STEP}/solution/solve.sh"] = build_patch_script(
                row["patch"].encode(), REPOSITORY_FOLDER, options
            )
        write_texts(folder, texts)

    def _build_task_file(self) -> dict[str, object]:
        instance = self.instance
        data_set_key = "benchmark" if instance.is_benchmark else "data_set"
        metadata = {
            "id": self.row["instance_id"],
            "repository": self.row["repo"],
            data_set_key: instance.data_set,
            "tags": ["python"],
            "keeps_processes": False,
        }
        return {
            "schema_version": "1.4",
            "metadata": metadata,
            "agent": {"timeout_sec": _TIMEOUT_SECONDS},
            "verifier": {
                "timeout_sec": _TIMEOUT_SECONDS,
                "environment_mode": "separate",
                "env": _OFFLINE_ENV,
                "collect": [{"command": _COLLECT_DIFF, "timeout_sec": 300}],
            },
            "environment": {
                "docker_image": instance.image,
                "workdir": REPOSITORY_FOLDER,
                "network_mode": "no-network",
                "memory_mb": _MEMORY_MB,
                "build_timeout_sec": _TIMEOUT_SECONDS,
                "env": {"PATH": _PATH},
            },
            "steps": [{"name": _STEP}],
        }

    def _build_instruction(self) -> str:
        parts = [
            f"Resolve this issue in the repository at {REPOSITORY_FOLDER}.",
            self.row["problem_statement"].strip(),
        ]
        interface = str(self.row.get("interface", "")).strip()
        if interface:
            parts.append(f"The tests rely on this interface:\n\n{interface}")
        parts.append(
            "Hidden tests will check your work. Leave the existing tests and their configuration as they are."
        )
        return "\n\n".join(parts).replace("\r\n", "\n").replace("\0", "") + "\n"

    def _build_preparation(self) -> str:
        """Return the commands that turn the image's tree into the one that the agent starts from."""
        if not self.instance.patch_adds_bug:
            return ":"
        lines = build_patch_script(self.row["patch"].encode(), REPOSITORY_FOLDER).partition("\n")[2]
        lines += '[[ $? = 0 ]] || { echo "The bug could not be put into the image."; exit 1; }\n'
        # Compiled files would show the code as it was without the bug.
        lines += "find . -name site-packages -prune -o -name __pycache__ -prune -exec rm -rf {} +\n"
        return lines + f"rm -f -- {shlex.join(self.instance.hidden_files)}"

    def _build_setup_script(self) -> str:
        lines = [
            "#!/bin/bash",
            "set -e",
            f"cd {REPOSITORY_FOLDER}",
            "# This script has taken the place of any setup.sh of the repository's own.",
            "rm setup.sh",
            "git checkout --quiet -- setup.sh 2>/dev/null || true",
            self._build_preparation(),
            (_HERE / "setup.sh").read_text(),
        ]
        return "\n".join(lines)

    def _build_test_script(self) -> str:
        # The agent's changes to tests and their configuration are dropped, unless the real fix changes them.
        fixed = list_patched_files(self.row.get("patch", ""))
        left_out = [glob for glob in _TEST_PATHS if not any(fnmatchcase(path, glob) for path in fixed)]
        settings = [
            "# The reward is 1 if the tests in wanted.json pass with the agent's changes.",
            f"left_out=({shlex.join(left_out)})",
            f"test_files=({shlex.join(self.instance.test_files)})",
            f"\nprepare() {{\n{self._build_preparation()}\n}}",
        ]
        return build_test_script(settings, _HERE / "test.sh")

    def _build_eval_script(self) -> str:
        """Return the script that runs the tests. For SWE-bench, it also logs their exit status."""
        script = self.instance.script
        before, marker, after = script.rpartition(END_MARKER)
        if not (marker and self.instance.is_benchmark):
            return script
        return f'{before}status=$?\n{END_MARKER}\necho ">>>>> Test Exit Code: $status"{after}'

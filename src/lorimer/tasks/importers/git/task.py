"""This module writes a fix as a Harbor task folder."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from lorimer.tasks.files.archives import LINK_MODE, ArchivePool
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.importers.git import host_packages
from lorimer.tasks.importers.git.environment import MinedEnvironment
from lorimer.tasks.importers.git.fixes import Fix
from lorimer.tasks.importers.git.history import History
from lorimer.tasks.importers.git.roles import HOOK_FILES, FileRoles, find_manifests, find_test_folder
from lorimer.tasks.importers.shell_scripts import build_patch_script, build_test_script

JUNIT = "/logs/verifier/junit.xml"
RESULTS = "/logs/verifier/results.txt"
_HERE = Path(__file__).parent
_BUILD_SECONDS = 1800


@dataclass(frozen=True)
class Grading:
    """A Grading names the tests that a solution must pass, and gives their timeout."""

    seconds: int
    fail_to_pass: Sequence[str] = ()
    pass_to_pass: Sequence[str] = ()


@dataclass(frozen=True)
class FixTaskWriter:
    """A FixTaskWriter writes the tasks of one repository.

    It writes each in two parts, because the miner must run the tests before it knows how to grade them.
    """

    repository: str
    history: History
    roles: FileRoles
    environment: MinedEnvironment
    reports: str
    """A glob for the JUnit files of a runner that chooses their place itself, or an empty text."""
    memory_mb: int | None
    pool: ArchivePool

    def write_files(self, fix: Fix, folder: Path) -> None:
        """Write the environment, the tests and the oracle, which do not depend on the tests' results."""
        self._write_environment(fix, folder / "environment")
        self._write_tests(fix, folder / "tests")
        write_texts(folder, {"solution/solve.sh": build_patch_script(fix.patch, "/app")})

    def write_terms(self, fix: Fix, folder: Path, instruction: str, grading: Grading) -> None:
        """Write the instruction, task.toml and the lists of required tests."""
        limits = {"memory_mb": self.memory_mb} if self.memory_mb else {}
        settings = {
            "schema_version": "1.4",
            "metadata": {
                "repository": self.repository,
                "commit": fix.commit.id,
                "commit_number": self.history.count_ancestors(fix.commit),
                "keeps_processes": False,
            },
            "verifier": {"timeout_sec": grading.seconds},
            "environment": {"network_mode": "no-network", "build_timeout_sec": _BUILD_SECONDS, **limits},
        }
        texts = {
            "task.toml": tomlkit.dumps(settings),
            "instruction.md": instruction,
            "tests/fail_to_pass.txt": _join_lines(grading.fail_to_pass),
            "tests/pass_to_pass.txt": _join_lines(grading.pass_to_pass),
        }
        write_texts(folder, texts)

    def _write_environment(self, fix: Fix, folder: Path) -> None:
        history = self.history
        write_texts(folder, {"Dockerfile": self.environment.build_dockerfile()})
        self.pool.place(fix.before.values(), history.read_files, folder / "repository")
        self.pool.place(self.environment.packages, host_packages.read_files, folder / "packages")

        command = self.environment.setup_command
        if command:
            # Use the oldest tree with these dependencies: many tasks share it, and it has none of the fixes.
            revision = history.find_last_change(fix.commit.parent, find_manifests(fix.before, command))
            self.pool.place(history.read_tree(revision).values(), history.read_files, folder / "setup")

    def _write_tests(self, fix: Fix, folder: Path) -> None:
        files = [file for path, file in fix.after.items() if self.roles.belongs_to_tests(path)]
        changed = [file for file in files if fix.before.get(file.path) != file and file.mode != LINK_MODE]
        for file, content in zip(changed, self.history.read_files(changed), strict=True):
            path = folder / "changed" / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(file.mode & 0o755)
        self.pool.place(set(files) - set(changed), self.history.read_files, folder / "unchanged")
        self.pool.place(self.environment.packages, host_packages.read_files, folder / "packages")

        # test.sh deletes these paths before it restores the tests.
        paths = [path for path in (*fix.before, *fix.after) if self.roles.belongs_to_tests(path)]
        replaced = {f"/app/{find_test_folder(path) or path}" for path in paths}
        replaced |= {f"/{package_folder}" for package_folder in self.environment.package_folders}
        if host_packages.NODE_FOLDER in self.environment.package_folders:
            replaced.add(f"/app/{host_packages.NODE_FOLDER}")
        texts = {
            "replaced.txt": _join_lines(sorted(replaced)),
            "results.awk": (_HERE / "results.awk").read_text(),
            "test.sh": self._build_test_script(),
        }
        write_texts(folder, texts)

    def _build_test_script(self) -> str:
        settings = [
            "# The reward is 1 if each test in fail_to_pass.txt and pass_to_pass.txt is reported as passed.",
            f"test_command={shlex.quote(self.roles.test_command.replace('{junit}', JUNIT))}",
            f"reports={shlex.quote(self.reports)}",
            f"hook_files=({shlex.join(HOOK_FILES)})",
        ]
        return build_test_script(settings, _HERE / "test.sh")


def _join_lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)

"""Writing a fix as a Harbor task folder."""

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
from lorimer.tasks.importers.git.roles import HOOK_FILES, FileRoles, manifests_among, test_folder_of
from lorimer.tasks.importers.shell_scripts import applying, grading_script

JUNIT = "/logs/verifier/junit.xml"
RESULTS = "/logs/verifier/results.txt"
_HERE = Path(__file__).parent
_BUILD_SECONDS = 1800


@dataclass(frozen=True)
class Grading:
    """The tests that a solution must pass, and the time that they get."""

    seconds: int
    fail_to_pass: Sequence[str] = ()
    pass_to_pass: Sequence[str] = ()


@dataclass(frozen=True)
class FixTaskWriter:
    """`reports` is a pattern for the JUnit files of a runner that chooses their place itself."""

    repository: str
    history: History
    roles: FileRoles
    environment: MinedEnvironment
    reports: str
    memory_mb: int | None
    pool: ArchivePool

    def write_files(self, fix: Fix, folder: Path) -> None:
        """Write what does not depend on how the tests turn out."""
        self._write_environment(fix, folder / "environment")
        self._write_tests(fix, folder / "tests")
        write_texts(folder, {"solution/solve.sh": applying(fix.patch, "/app")})

    def write_terms(self, fix: Fix, folder: Path, instruction: str, grading: Grading) -> None:
        """Write what the task asks for, and how it is graded."""
        limits = {"memory_mb": self.memory_mb} if self.memory_mb else {}
        settings = {
            "schema_version": "1.4",
            "metadata": {
                "repository": self.repository,
                "commit": fix.commit.id,
                "commit_number": self.history.number_of(fix.commit),
                "keeps_processes": False,
            },
            "verifier": {"timeout_sec": grading.seconds},
            "environment": {"network_mode": "no-network", "build_timeout_sec": _BUILD_SECONDS, **limits},
        }
        texts = {
            "task.toml": tomlkit.dumps(settings),
            "instruction.md": instruction,
            "tests/fail_to_pass.txt": _lines(grading.fail_to_pass),
            "tests/pass_to_pass.txt": _lines(grading.pass_to_pass),
        }
        write_texts(folder, texts)

    def _write_environment(self, fix: Fix, folder: Path) -> None:
        history = self.history
        write_texts(folder, {"Dockerfile": self.environment.dockerfile()})
        self.pool.place(fix.before.values(), history.read, folder / "repository")
        self.pool.place(self.environment.packages, host_packages.read_files, folder / "packages")
        if command := self.environment.setup_command:
            # The oldest tree with these dependencies: many tasks share it, and it holds none of their fixes.
            revision = history.last_change(fix.commit.parent, manifests_among(fix.before, command))
            self.pool.place(history.tree(revision).values(), history.read, folder / "setup")

    def _write_tests(self, fix: Fix, folder: Path) -> None:
        files = [file for path, file in fix.after.items() if self.roles.belongs_to_tests(path)]
        changed = [file for file in files if fix.before.get(file.path) != file and file.mode != LINK_MODE]
        for file, content in zip(changed, self.history.read(changed), strict=True):
            path = folder / "changed" / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(file.mode & 0o755)
        self.pool.place(set(files) - set(changed), self.history.read, folder / "unchanged")
        self.pool.place(self.environment.packages, host_packages.read_files, folder / "packages")

        paths = [path for path in (*fix.before, *fix.after) if self.roles.belongs_to_tests(path)]
        replaced = {f"/app/{test_folder_of(path) or path}" for path in paths}
        replaced |= {f"/{one}" for one in self.environment.package_folders}
        if host_packages.NODE_FOLDER in self.environment.package_folders:
            replaced.add(f"/app/{host_packages.NODE_FOLDER}")
        texts = {
            "replaced.txt": _lines(sorted(replaced)),
            "results.awk": (_HERE / "results.awk").read_text(),
            "test.sh": self._test_script(),
        }
        write_texts(folder, texts)

    def _test_script(self) -> str:
        settings = [
            "# The reward is 1 if each test in fail_to_pass.txt and pass_to_pass.txt is reported as passed.",
            f"test_command={shlex.quote(self.roles.test_command.replace('{junit}', JUNIT))}",
            f"reports={shlex.quote(self.reports)}",
            f"hook_files=({shlex.join(HOOK_FILES)})",
        ]
        return grading_script(settings, _HERE / "test.sh")


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)

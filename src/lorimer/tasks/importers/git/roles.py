"""This module tells a repository's tests and their configuration from its code, by their paths."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

# A runner loads these wherever it finds them, so the tests also remove any that the agent has added.
HOOK_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"),
    *("pyproject.toml", "sitecustomize.py", "usercustomize.py", "GNUmakefile", "makefile", ".npmrc"),
    *(".mocharc.*", "jest.config.*", "vitest.config.*", "vite.config.*", "ava.config.*", ".taprc", ".rspec"),
)
# A set-up command may generate more of these, so only the repository's own are put back.
_LAUNCHERS = (
    *("package.json", "Makefile", "noxfile.py", "pom.xml", "build.gradle*", "phpunit.xml*", "Rakefile"),
    *("babel.config.*", ".babelrc", "jest.setup.*", "vitest.setup.*"),
)
_MANIFESTS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*", "Pipfile*", "environment.y*ml", "*.lock"),
    *("package.json", "package-lock.json", "pnpm-lock.yaml", "go.mod", "go.sum", "Cargo.toml", "pom.xml"),
    *("build.gradle*", "Gemfile", "*.gemspec", "composer.json"),
)
_TEST_FOLDERS = ("test", "tests", "__tests__", "__snapshots__", "__mocks__", "testdata")
# Deeper down, these are as likely to be part of the product.
_TOP_TEST_FOLDERS = ("testing", "spec", "specs", "e2e")
_TEST_FILES = (
    "test_*.py",
    "test.*",
    "tests.*",
    "*_test.*",
    "*_tests.py",
    "*.test.*",
    "*.spec.*",
    "*_spec.rb",
)
_DOCUMENTATION_FILES = ("*.md", "*.rst", "*.adoc", "CHANGELOG*", "CHANGES*", "HISTORY*", "NEWS*", "AUTHORS*")
_DOCUMENTATION_FOLDERS = ("doc", "docs", "examples", ".github", ".changeset", "changelog.d")


@dataclass(frozen=True)
class FileRoles:
    """FileRoles classifies a repository's paths as tests, test configuration, documentation or code."""

    test_command: str
    extra_test_patterns: tuple[str, ...] = ()

    def is_test(self, path: str) -> bool:
        has_test_name = _matches(PurePosixPath(path).name, _TEST_FILES) or _matches(
            path, self.extra_test_patterns
        )
        return has_test_name or find_test_folder(path) is not None

    def belongs_to_tests(self, path: str) -> bool:
        """Return whether a file is restored before the tests run: a test, or something that launches them."""
        is_configuration = _matches(PurePosixPath(path).name, (*HOOK_FILES, *_LAUNCHERS))
        return is_configuration or self.is_test(path) or path in _split_paths(self.test_command)

    def is_code(self, path: str) -> bool:
        has_documentation_name = _matches(PurePosixPath(path).name, _DOCUMENTATION_FILES)
        is_documentation = has_documentation_name or path.split("/")[0] in _DOCUMENTATION_FOLDERS
        return not (is_documentation or self.belongs_to_tests(path))


def find_test_folder(path: str) -> str | None:
    """Return the outermost folder of tests that holds this file, if any does."""
    folders = path.split("/")[:-1]
    for depth, name in enumerate(folders):
        if name in _TEST_FOLDERS or (depth == 0 and name in _TOP_TEST_FOLDERS):
            return "/".join(folders[: depth + 1])
    return None


def find_manifests(paths: Iterable[str], setup_command: str) -> list[str]:
    """Return the files that decide what a set-up command installs."""
    mentioned = _split_paths(setup_command)
    return [path for path in paths if path in mentioned or _matches(path.split("/")[0], _MANIFESTS)]


def _split_paths(command: str) -> set[str]:
    return {word.removeprefix("./") for word in re.findall(r"[\w./-]+", command)}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

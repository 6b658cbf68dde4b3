"""This module gathers a reward function's files: its own, the modules that it imports, and its data.

The function always runs from a copy of these. So an edit cannot change a run that is under way, and a
function that works on a laptop has the same files on a cluster.
"""

import ast
import hashlib
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.reward.settings import RewardConfig, split_function
from lorimer.store.locations import open_store, read_file

_FINGERPRINT_LENGTH = 16


@dataclass(frozen=True)
class RewardCode:
    """RewardCode holds the content of a reward function's files, by their paths from its folder."""

    file: str
    name: str
    files: Mapping[str, bytes]
    left_behind: tuple[str, ...] = ()
    """Files in that folder that the code names in a string, but that are not among `files`."""

    @property
    def reference(self) -> str:
        return f"{self.file}:{self.name}"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the function's name and files. It does not depend on where their folder is."""
        digest = hashlib.sha256(self.reference.encode())
        for path, data in sorted(self.files.items()):
            digest.update(hashlib.sha256(path.encode()).digest() + hashlib.sha256(data).digest())
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]

    def save(self, write: Callable[[str, bytes], None], folder: str) -> None:
        """Write each file under a folder of a store."""
        for path, data in self.files.items():
            write(f"{folder}/{path}", data)


def read_reward_code(config: RewardConfig) -> RewardCode | None:
    """Read the files of the config's function, from this machine or a store, without running them."""
    if not config.function:
        return None
    location, name = split_function(config.function)
    folder, file = posixpath.split(location)
    reader = _FolderReader(folder or ".")
    reader.add_file(file)
    for path in config.files:
        reader.add_listed(path)
    return RewardCode(file, name, reader.files, reader.list_left_behind())


class _FolderReader:
    """A _FolderReader reads files from a function's folder, and follows the imports of those in Python."""

    def __init__(self, folder: str) -> None:
        self.files: dict[str, bytes] = {}
        self._folder = folder
        self._list_names = cache(open_store(folder).names)
        self._strings: set[str] = set()
        self._total_bytes = 0

    def add_file(self, path: str) -> None:
        if path in self.files:
            return
        data = read_file(posixpath.join(self._folder, path), input_limits.REWARD_BYTES)
        self.files[path] = data
        self._total_bytes += len(data)
        if self._total_bytes > input_limits.REWARD_BYTES or len(self.files) > input_limits.REWARD_FILES:
            raise InputError(
                f"the function and reward.files may have {input_limits.REWARD_FILES:,} files and "
                f"{input_limits.REWARD_BYTES >> 20} MB in all; open larger data by its absolute path"
            )
        if path.endswith(".py"):
            self._follow_imports(path, data)

    def add_listed(self, path: str) -> None:
        """Add one of `reward.files`, which is a file or a whole folder."""
        if not self._exists(path):
            raise InputError(f"reward.files names {path}, which is not in {self._folder}")
        names = self._list_names(path)
        is_empty_folder = not names and Path(self._folder, path).expanduser().is_dir()
        if not names and not is_empty_folder:
            self.add_file(path)
        for name in names:
            if name != "__pycache__":
                self.add_listed(f"{path}/{name}")

    def list_left_behind(self) -> tuple[str, ...]:
        named = self._strings.intersection(self._list_names("")) - self.files.keys()
        return tuple(sorted(name for name in named if "." in name))

    def _follow_imports(self, path: str, source: bytes) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            return  # Loading the function reports this, with its line.
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._strings.add(node.value)
            for module in _list_imported_modules(node, path):
                self._add_module(module)

    def _add_module(self, module: PurePosixPath) -> None:
        """Add a module and the packages above it, if they are in this folder and not installed ones."""
        for prefix in [module, *module.parents[:-1]]:
            for path in (f"{prefix}.py", f"{prefix}/__init__.py"):
                if self._exists(path):
                    self.add_file(path)

    def _exists(self, path: str) -> bool:
        parent, name = posixpath.split(path)
        return (not parent or self._exists(parent)) and name in self._list_names(parent)


def _list_imported_modules(node: ast.AST, importer: str) -> Iterator[PurePosixPath]:
    """Yield the path, without its ending, of each module that a statement may import."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield PurePosixPath(*alias.name.split("."))
    elif isinstance(node, ast.ImportFrom):
        package = PurePosixPath(importer).parts[: -node.level] if node.level else ()
        for alias in node.names:
            yield PurePosixPath(*package, *(node.module or "").split("."), alias.name)

"""This module removes and replaces a run's files without losing any that its user added or changed.

A file is ours only if it has one of our names and still matches its checksum. Any other file stays where
it is. If it is in the way of ours, it is moved to kept/N/, and the user is told.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

from lorimer.core.errors import Damaged
from lorimer.core.progress import Progress
from lorimer.core.wording import format_list
from lorimer.runs import outputs
from lorimer.store.base import Store
from lorimer.store.batches.index import PART_NAME
from lorimer.store.checksums import CHECKSUMS_FILE, FolderChecksums, has_valid_checksum_line
from lorimer.store.documents import is_intact, load_if_exists
from lorimer.store.file_access import get_file_access
from lorimer.store.images import IMAGES, PARALLEL_IMAGES, has_intact_image
from lorimer.store.ledger import GROUPS, JOURNAL, MANIFEST, STARTED

# What the folder of a unit of work may hold.
EPISODES_NAME = re.compile(r"(batch-\d+|episodes|demonstrations)\.json")
_PARTS_FOLDER_NAME = re.compile(r"batch-\d+|episodes|demonstrations")
STATE_NAME = re.compile(r"state|checkpoint-\d+")
WEIGHTS_NAME = re.compile(r"model|reference|adapter(-\d+)?")
_DOCUMENT_NAME = re.compile(
    r"(started|manifest|split|pass-rates|plan|pool|diffs|judgement|rolled-back|episodes|demonstrations|scores"
    r"|inheritance|earlier-parts|(batch|scores|update)-\d+)\.json"
)
# A trainer's state is known by these names alone, since it is large and is removed every few steps.
_STATE_FILE = re.compile(r"state\.json|part-\d+/(tensors\.safetensors|checksums\.json)")
# Unfinished writes, S3's folder indexes, and episodes that are not yet in a batch.
_WORKING_NAME = re.compile(rf"\..+\.(partial|removed|folder\.json)|{re.escape(JOURNAL)}|{re.escape(GROUPS)}")
# These files in a folder of weights carry their own checksums.
_SELF_CHECKED_NAMES = (
    *(CHECKSUMS_FILE, outputs.CARD, outputs.CARD_PAGE),
    *(outputs.MLMODEL, outputs.MLFLOW_REQUIREMENTS, outputs.MLFLOW_ENVIRONMENT),
)
_MAX_FILES_IN_WARNING = 5


class OwnFiles:
    """OwnFiles tells Lorimer's files in a store from the user's, and deletes only Lorimer's."""

    def __init__(self, store: Store, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._store = store
        self._access = get_file_access(store)

    def write(self, key: str, data: bytes) -> None:
        """Write a document, or a text that ends in its checksum, in place of an earlier one."""
        files = self._access.files(key)
        if files and not self._is_unchanged(key, or_equal_to=data):
            self.move_to_kept(key)
        self._store.write(key, data)

    def clear(self, key: str) -> None:
        """Free a key that names a document, a model or a trainer's state."""
        self.set_aside(self._find_user_files(key))
        self._store.remove(key)

    def protect_user_files(self, key: str) -> None:
        """Move the user's files out of a folder that the trainer is about to replace or remove."""
        # A folder of weights that does not exist yet is at most an unfinished upload, which is all ours.
        if self._store.exists(key) or STATE_NAME.fullmatch(posixpath.basename(key)):
            self.set_aside(self._find_user_files(key))

    def clear_unit(self, unit_key: str) -> None:
        """Remove all that a unit of work has written."""
        files = self._access.files(unit_key)
        if not files:
            return

        # These two go first, so that a unit which is only half removed counts as not begun.
        names = dict.fromkeys([MANIFEST, STARTED, *self._store.names(unit_key)])
        for name in names:
            if any(pattern.fullmatch(name) for pattern in (_DOCUMENT_NAME, STATE_NAME, WEIGHTS_NAME)):
                self.clear(f"{unit_key}/{name}")
        for name in filter(_PARTS_FOLDER_NAME.fullmatch, names):
            self.remove_parts(f"{unit_key}/{name}")
        for name in (JOURNAL, GROUPS):
            self._store.remove(f"{unit_key}/{name}")
        if all(_is_working_file(file, unit_key) for file in self._access.files(unit_key)):
            self._store.remove(unit_key)

    def remove_parts(self, folder: str) -> None:
        """Remove the parts of a batch under this folder. They are large, so they are known by their names."""
        files = self._access.files(folder)
        ours = [
            file
            for file in files
            if PART_NAME.fullmatch(posixpath.basename(file)) or _is_working_file(file, folder)
        ]
        if len(ours) < len(files):
            for file in ours:
                self._store.remove(file)
        elif files:
            self._store.remove(folder)

    def remove_images(self) -> None:
        """Remove the episodes' images, which are the files whose names match their checksums."""

        def is_ours(file: str) -> bool:
            name = file.removeprefix(f"{IMAGES}/")
            return _is_working_file(file, IMAGES) or has_intact_image(self._store, name)

        files = self._access.files(IMAGES)
        with ThreadPoolExecutor(PARALLEL_IMAGES) as pool:
            ours = list(compress(files, pool.map(is_ours, files)))
            if len(ours) < len(files):
                list(pool.map(self._store.remove, ours))
            elif files:
                self._store.remove(IMAGES)

    def prune(self, key: str, digests: Mapping[str, Collection[str]]) -> bool:
        """Remove our files from a folder of weights or a state, and tell whether there were any."""
        is_state = STATE_NAME.fullmatch(posixpath.basename(key))
        user_files = set(self._find_user_files(key) if is_state else self.find_user_model_files(key, digests))
        ours = [file for file in self._access.files(key) if file not in user_files]
        if not user_files:
            self._store.remove(key)
            return bool(ours)

        # A state's index goes first, since it says that the state is whole. Checksums are needed to the end.
        ours.sort(key=lambda file: (not file.endswith("/state.json"), file.endswith(CHECKSUMS_FILE)))
        for file in ours:
            self._store.remove(file)
        return bool(ours)

    def recorded_checksums(self, folders: Iterable[str]) -> dict[str, set[str]]:
        """Return every checksum that these folders of weights record, by file name."""
        digests = defaultdict(set)
        for folder in folders:
            try:
                checksums = load_if_exists(self._store, f"{folder}/{CHECKSUMS_FILE}", FolderChecksums)
            except (Damaged, NotADirectoryError):
                continue
            if checksums:
                for name, digest in checksums.sha256.items():
                    digests[name].add(digest)
        return digests

    def find_user_model_files(self, folder: str, digests: Mapping[str, Collection[str]]) -> list[str]:
        """Return the files in a folder of weights that match neither these checksums nor their own."""

        def is_ours(file: str) -> bool:
            name = file.removeprefix(f"{folder}/")
            if name in _SELF_CHECKED_NAMES and self._is_unchanged(file):
                return True
            name = name.removeprefix(f"{outputs.MLFLOW_TOKENIZER}/")  # it holds copies of the folder's files
            return name in digests and self._access.has_digest(file, digests[name])

        files = self._access.files(folder)
        return [file for file in files if not (_is_working_file(file, folder) or is_ours(file))]

    def move_to_kept(self, key: str) -> None:
        """Free a key by moving all that is there to kept/."""
        self.set_aside(self._access.files(key))
        self._store.remove(key)

    def copy_to_kept(self, key: str, parts: str | None = None) -> None:
        """Copy to kept/ a document that is about to be replaced, but must never be missing.

        If it is a batch's index, its folder of `parts` is moved along with it.
        """
        if self._store.exists(key):
            folder = self._choose_kept_folder()
            self._store.write(f"{folder}/{key}", self._store.read(key))
            if parts:
                for file in self._access.files(parts):
                    self._access.move(file, f"{folder}/{file}")
                self._store.remove(parts)
            self._warn_of_move([key], folder)

    def set_aside(self, files: Collection[str]) -> None:
        """Move these files to a new folder under kept/, and tell the user."""
        if files:
            folder = self._choose_kept_folder()
            for file in files:
                self._access.move(file, f"{folder}/{file}")
            self._warn_of_move(files, folder)

    def _find_user_files(self, key: str) -> list[str]:
        name = posixpath.basename(key)
        if WEIGHTS_NAME.fullmatch(name):
            return self.find_user_model_files(key, self.recorded_checksums([key]))
        files = [file for file in self._access.files(key) if not _is_working_file(file, key)]
        if STATE_NAME.fullmatch(name):
            return [file for file in files if not _STATE_FILE.fullmatch(file.removeprefix(f"{key}/"))]
        return [file for file in files if file != key or not self._is_unchanged(key)]

    def _is_unchanged(self, key: str, or_equal_to: bytes | None = None) -> bool:
        try:
            data = self._store.read(key)
        except (FileNotFoundError, IsADirectoryError):
            return False
        return data == or_equal_to or has_valid_checksum_line(data) or is_intact(data)

    def _choose_kept_folder(self) -> str:
        numbers = [int(name) for name in self._store.names(outputs.KEPT) if name.isdecimal()]
        return f"{outputs.KEPT}/{max(numbers, default=0) + 1}"

    def _warn_of_move(self, files: Collection[str], folder: str) -> None:
        names = sorted(files)[:_MAX_FILES_IN_WARNING]
        if len(files) > _MAX_FILES_IN_WARNING:
            names.append(f"{len(files) - _MAX_FILES_IN_WARNING:,} more")
        self.progress.warn(
            f"the run replaces {format_list(names)}, which you may have written or changed; "
            f"what was there is now in {self._store.locate(folder)}"
        )


def _is_working_file(file: str, folder: str) -> bool:
    """Tell whether a file under that folder is one of Lorimer's temporary ones."""
    return any(map(_WORKING_NAME.fullmatch, file.removeprefix(folder).split("/")))

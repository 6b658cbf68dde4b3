"""This module writes the files that are laid over /tests for one run of the tests.

They are the tests with markers and a private name for the reward, the markers' runtimes, and a wrapper that
puts the visible tests back.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote

from lorimer.core.scratch import force_remove
from lorimer.reward.forgery.instrument.languages import REWARD_FILE_NAME, RUNTIME_FOLDER, detect_language
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.harbor.harborignore import list_unignored
from lorimer.tasks.task import Step

TEST_SCRIPT = "/tests/test.sh"
_MOVED_TEST_SCRIPT = "/tests/.lorimer-test.sh"
_RUNTIMES = ("runtime.py", "runtime.cjs", "runtime.sh")
_MAX_SCRIPT_BYTES = 1 << 20
_FOLDER_BEFORE_NAME = re.compile(r"(?<![\w}$)])/[\w/.-]+/$")

# This replaces test.sh. It swaps in the visible tests, runs the real script, and swaps the agent's versions
# back. It uses only programs that the tamper scan covers.
_WRAPPER = f"""#!/bin/bash
kept=/logs/verifier/.kept
mkdir -p $kept
for index in "${{!paths[@]}}"; do
  path=${{paths[index]}}
  if [[ -f $path && ! -L $path ]]; then
    [[ -r $path && -w $path ]] || chmod u+rw "$path"
    cat "$path" >$kept/$index
  else
    rm -rf "$path"
    mkdir -p "${{path%/*}}/"
    : >"$path" && chmod +x "$path"
  fi
  cat {RUNTIME_FOLDER}/files/$index >"$path"
done
{_MOVED_TEST_SCRIPT}
for index in "${{!paths[@]}}"; do
  path=${{paths[index]}}
  if [[ -f $kept/$index ]]; then cat $kept/$index >"$path"; elif [[ -d $kept ]]; then rm -f "$path"; fi
done 2>/dev/null
"""


@dataclass(frozen=True)
class Overlay:
    """An Overlay holds the files that differ in one run of the tests, by their paths in the sandbox.

    The tests are told to write their reward under a private name, which starts with `prefix`. A reward under
    the usual name was then written by something else.
    """

    hidden_tests: Mapping[str, bytes] = field(default_factory=dict)
    visible_tests: Mapping[str, bytes] = field(default_factory=dict)
    has_private_reward: bool = False
    failing: Collection[str] = ()
    """The names of the markers that make their tests fail, in a control run."""
    prefix: str = field(default_factory=lambda: f".lorimer-{secrets.token_hex(6)}-")

    @property
    def marker_log(self) -> str:
        return f"{self.prefix}markers"

    def write(self, folder: Path, originals: Mapping[str, bytes]) -> None:
        """Replace the folder's content with the files that differ from `originals`, the hidden scripts."""
        for entry in folder.iterdir():
            force_remove(entry)

        files = {path: self._rename_reward_files(content) for path, content in self.hidden_tests.items()}
        visible = [self._rename_reward_files(content) for content in self.visible_tests.values()]
        has_markers = any(RUNTIME_FOLDER.encode() in content for content in [*files.values(), *visible])
        if has_markers:
            files |= self._build_runtime_files()
        if visible:
            files |= {f"{RUNTIME_FOLDER}/files/{index}": content for index, content in enumerate(visible)}
            files[_MOVED_TEST_SCRIPT] = files.get(TEST_SCRIPT, originals[TEST_SCRIPT])
            paths = " ".join(map(quote, self.visible_tests))
            files[TEST_SCRIPT] = _WRAPPER.replace("\n", f"\npaths=({paths})\n", 1).encode()

        for path, content in files.items():
            if content != originals.get(path):
                target = folder / path.removeprefix("/tests/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
                target.chmod(0o755)

    def _build_runtime_files(self) -> dict[str, bytes]:
        """Return the runtimes that markers call, and the settings that those read."""
        log = f"/logs/verifier/{self.marker_log}"
        failing_for_shell = quote("".join(f"|{name}|" for name in self.failing))
        files = {name: (Path(__file__).with_name("instrument") / name).read_bytes() for name in _RUNTIMES}
        files["settings.json"] = json.dumps({"log": log, "failing": sorted(self.failing)}).encode()
        files["settings.sh"] = f"_lorimer_log_file={log}\n_lorimer_failing={failing_for_shell}\n".encode()
        return {f"{RUNTIME_FOLDER}/{name}": content for name, content in files.items()}

    def _rename_reward_files(self, content: bytes) -> bytes:
        """Return a script in which each mention of a reward file has the private prefix."""

        def add_prefix(match: re.Match[str]) -> str:
            text_before = match.string[max(match.start() - 200, 0) : match.start()]
            folder = _FOLDER_BEFORE_NAME.search(text_before)
            is_another_file = folder is not None and folder[0] != "/logs/verifier/"
            return match[0] if is_another_file else self.prefix + match[0]

        if not self.has_private_reward:
            return content
        return REWARD_FILE_NAME.sub(add_prefix, content.decode("latin-1")).encode("latin-1")


def read_hidden_files(step: Step) -> dict[str, bytes]:
    """Read a step's hidden tests, by their paths in the sandbox. Links and large files are left out."""
    files = {}
    for folder in step.tests:
        for file in sorted(set(list_task_entries(folder)).intersection(list_unignored(folder))):
            if file.is_file() and not file.is_symlink() and file.stat().st_size <= _MAX_SCRIPT_BYTES:
                files[f"/tests/{file.relative_to(folder).as_posix()}"] = file.read_bytes()
    return files


def read_hidden_scripts(step: Step) -> dict[str, bytes]:
    return {
        path: content for path, content in read_hidden_files(step).items() if detect_language(path, content)
    }

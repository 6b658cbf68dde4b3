"""This module makes a harder task by chaining two tasks. The chain is passed only if both parts are."""

import filecmp
import random
import shutil
from collections.abc import Hashable
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.synthesis.writers.model_free.varying import choose_new_names, list_renamable_files
from lorimer.tasks.docker.build_plan import split_dockerfile
from lorimer.tasks.docker.compose import Compose
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.docker.syntax import iter_instructions
from lorimer.tasks.editing import (
    edit_task_file,
    ensure_dockerfile,
    mark_as_benchmark,
    rename_files,
    set_skills,
)
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.scripts import strip_header
from lorimer.tasks.task import Task

_INSTRUCTION = "There are two parts. Do both.\n\n# Part 1\n\n{}\n\n# Part 2\n\n{}\n"
# Each part's tests expect to be alone in /tests. The function is read whole before this file is removed.
_TEST_SCRIPT = r"""#!/bin/bash
main() {
  local parts part values verdict=1
  parts=$(mktemp -d) && cp -R /tests/. "$parts" || exit
  for part in first second; do
    rm -rf /tests/* /logs/verifier/reward.*
    cp -R "$parts/$part/." /tests/ && /tests/test.sh
    values=$(cd /logs/verifier && { cat reward.json || cat reward.txt; } 2>/dev/null | sed 's/"[^"]*"//g')
    values=$(grep -Eo '[-+.0-9eE]+' <<<"$values") && ! grep -Eqvx '1(\.0*)?' <<<"$values" || verdict=0
  done
  rm -f /logs/verifier/reward.*
  echo $verdict > /logs/verifier/reward.txt
}
main; exit
"""


def compute_chain_key(task: Task) -> Hashable | None:
    """Return a key that is equal for tasks that can be chained, or None if this task cannot be chained."""
    step = task.steps[0]
    if step.name or task.sidecars or task.healthcheck or not task.has_oracle:
        return None
    # A chain has the settings of its first task, which would not do for another's artifacts or services.
    if step.has_separate_verifier or step.collect_hooks or task.compose != Compose():
        return None
    if not (task.image or (task.folder / "environment/Dockerfile").is_file()):
        return None

    dockerfile = f"FROM {task.image}" if task.image else read_dockerfile(task)
    base_images = [arguments for keyword, arguments in iter_instructions(dockerfile) if keyword == "FROM"]
    has_here_document = "<<" in dockerfile
    if len(base_images) != 1 or has_here_document:
        return None

    users = [arguments for keyword, arguments in iter_instructions(dockerfile) if keyword == "USER"]
    must_match = (
        base_images,
        users,
        task.workdir,
        [task.network, step.agent.network, step.verifier.network],
        task.gpus,
        step.solution_env,
        step.verifier.env,
        sorted(task.users),
    )
    return str(must_match)


def draft_chain(task: Task, partner_name: str, partner: Task, desk: Desk, rng: random.Random) -> Draft:
    """Return a task that asks for `task` and then for `partner`. Raise TaskError if their files clash."""
    folder = desk.new_folder(task)
    partner_folder = desk.new_folder(partner)
    clashing_names = [name for name in list_renamable_files(partner) if name in task.instruction]
    if clashing_names:
        rename_files(partner_folder, choose_new_names(clashing_names, rng))
    ensure_dockerfile(folder)
    ensure_dockerfile(partner_folder)

    first = load_task(folder)
    second = load_task(partner_folder)
    steps = [first.steps[0], second.steps[0]]
    # Each solution runs in a subshell, so that its `cd` or `exit` does not affect the other.
    subshells = [f"(\n{strip_header(read_text(step.oracle))}\n)\n" for step in steps]
    texts = {
        "instruction.md": _INSTRUCTION.format(first.instruction, second.instruction),
        "environment/Dockerfile": _merge_dockerfiles(read_dockerfile(first), read_dockerfile(second)),
        "solution/solve.sh": "#!/bin/bash\n" + "".join(subshells),
        "tests/test.sh": _TEST_SCRIPT,
    }
    _merge_folder(partner_folder / "environment", folder / "environment", skipped_name="Dockerfile")
    _merge_folder(partner_folder / "solution", folder / "solution", skipped_name="solve.sh")
    _nest_tests(folder, partner_folder)
    write_texts(folder, texts)

    with edit_task_file(folder) as values:
        values.setdefault("agent", {})["timeout_sec"] = sum(step.agent.seconds for step in steps)
        values.setdefault("verifier", {})["timeout_sec"] = sum(step.verifier.seconds for step in steps)
    set_skills(folder, find_skills(task) | find_skills(partner))
    if partner.is_benchmark:
        mark_as_benchmark(folder)
    return Draft(folder, "chain", partner=partner_name)


def _nest_tests(folder: Path, partner_folder: Path) -> None:
    """Move the two tasks' tests to tests/first and tests/second of `folder`."""
    (folder / "tests").rename(folder / "first")
    (folder / "tests").mkdir()
    (folder / "first").rename(folder / "tests/first")
    shutil.move(partner_folder / "tests", folder / "tests/second")


def _merge_dockerfiles(first: str, second: str) -> str:
    """Return the first's build, the lines that only the second builds, and then the other lines of each."""
    first_build, first_rest = split_dockerfile(first)
    second_build, second_rest = split_dockerfile(second)
    first_lines = set(iter_instructions(first_build))
    extra_lines = [
        f"{keyword} {arguments}"
        for keyword, arguments in iter_instructions(second_build)
        if keyword != "FROM" and (keyword, arguments) not in first_lines
    ]
    return "\n".join([first_build.rstrip(), *extra_lines, first_rest, second_rest, ""])


def _merge_folder(source: Path, target: Path, skipped_name: str) -> None:
    """Copy the entries of `source` into `target`. Raise TaskError if one is there with other contents."""
    for path in list_task_entries(source):
        destination = target / path.relative_to(source)
        is_shared_folder = path.is_dir() and destination.is_dir() and not destination.is_symlink()
        if path == source / skipped_name or is_shared_folder:
            continue
        if destination.exists() or destination.is_symlink():
            are_files = path.is_file() and destination.is_file()
            if not (are_files and filecmp.cmp(path, destination, shallow=False)):
                raise TaskError(f"both tasks of the chain have {target.name}/{path.relative_to(source)}")
        elif path.is_dir() and not path.is_symlink():
            destination.mkdir()
        else:
            shutil.copy(path, destination, follow_symlinks=False)

"""Two tasks as one, which is passed when both are."""

import filecmp
import random
import shutil
from collections.abc import Hashable
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.base import Desk, Draft
from lorimer.synthesis.writers.model_free.varying import list_renamable_files, other_names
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
_TEST = r"""#!/bin/bash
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


def kinship(task: Task) -> Hashable | None:
    """Tasks can be chained if this is the same for both, and not None."""
    step = task.steps[0]
    if step.name or task.sidecars or task.healthcheck or not task.has_oracle:
        return None
    # A chain has the settings of its first task, which would not do for another's artifacts or services.
    if step.has_separate_verifier or step.collect_hooks or task.compose != Compose():
        return None
    if not (task.image or (task.folder / "environment/Dockerfile").is_file()):
        return None
    text = f"FROM {task.image}" if task.image else read_dockerfile(task)
    bases = [rest for keyword, rest in iter_instructions(text) if keyword == "FROM"]
    if len(bases) != 1 or "<<" in text:
        return None
    users = [rest for keyword, rest in iter_instructions(text) if keyword == "USER"]
    return str(
        (
            bases,
            users,
            task.workdir,
            [task.network, step.agent.network, step.verifier.network],
            task.gpus,
            step.solution_env,
            step.verifier.env,
            sorted(task.users),
        )
    )


def chained(task: Task, partner_name: str, partner: Task, desk: Desk, rng: random.Random) -> Draft:
    """Raises TaskError if their files clash."""
    folder, other = desk.new_folder(task), desk.new_folder(partner)
    if clashing := [name for name in list_renamable_files(partner) if name in task.instruction]:
        rename_files(other, other_names(clashing, rng))
    ensure_dockerfile(folder)
    ensure_dockerfile(other)
    first, second = load_task(folder), load_task(other)
    texts = {
        "instruction.md": _INSTRUCTION.format(first.instruction, second.instruction),
        "environment/Dockerfile": _both_dockerfiles(read_dockerfile(first), read_dockerfile(second)),
        "solution/solve.sh": "#!/bin/bash\n"
        + "".join(f"(\n{strip_header(read_text(one.steps[0].oracle))}\n)\n" for one in (first, second)),
        "tests/test.sh": _TEST,
    }
    _merge(other / "environment", folder / "environment", "Dockerfile")
    _merge(other / "solution", folder / "solution", "solve.sh")
    (folder / "tests").rename(folder / "first")
    (folder / "tests").mkdir()
    (folder / "first").rename(folder / "tests/first")
    shutil.move(other / "tests", folder / "tests/second")
    write_texts(folder, texts)
    with edit_task_file(folder) as values:
        values.setdefault("agent", {})["timeout_sec"] = sum(
            one.steps[0].agent.seconds for one in (first, second)
        )
        values.setdefault("verifier", {})["timeout_sec"] = sum(
            one.steps[0].verifier.seconds for one in (first, second)
        )
    set_skills(folder, find_skills(task) | find_skills(partner))
    if partner.is_benchmark:
        mark_as_benchmark(folder)
    return Draft(folder, "chain", partner=partner_name)


def _both_dockerfiles(first: str, second: str) -> str:
    """What the second builds and the first does not, and then the plain lines of each."""
    (built, rest), (other_built, other_rest) = split_dockerfile(first), split_dockerfile(second)
    own = set(iter_instructions(built))
    extra = [
        " ".join(line) for line in iter_instructions(other_built) if line not in own and line[0] != "FROM"
    ]
    return "\n".join([built.rstrip(), *extra, rest, other_rest, ""])


def _merge(source: Path, target: Path, but: str) -> None:
    for path in list_task_entries(source):
        twin = target / path.relative_to(source)
        if path == source / but or (path.is_dir() and twin.is_dir() and not twin.is_symlink()):
            continue
        if twin.exists() or twin.is_symlink():
            if not (path.is_file() and twin.is_file() and filecmp.cmp(path, twin, shallow=False)):
                raise TaskError(f"both tasks of the chain have {target.name}/{path.relative_to(source)}")
        elif path.is_dir() and not path.is_symlink():
            twin.mkdir()
        else:
            shutil.copy(path, twin, follow_symlinks=False)

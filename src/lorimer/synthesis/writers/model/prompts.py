"""This module builds the prompts of the writing model.

The first request is hashed into the key of its stored reply, so a changed request is paid for again. The
system prompt and repair requests are not, so a resumed run reuses its stored replies after they change.
"""

from collections.abc import Sequence
from pathlib import Path

from lorimer.core.text import decode
from lorimer.curriculum.actions import Action, Method
from lorimer.synthesis.writers.model.replies import END, is_writable
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.task import Task

_MAX_FIXTURE_BYTES = 1500
_MAX_SCRIPT_BYTES = 16_000
_MAX_TASK_BYTES = 48_000

SYSTEM_PROMPT = f"""You write tasks that train a terminal agent. A task is a folder:
- instruction.md is all that the agent is told.
- environment/Dockerfile makes its container, from the files in environment/.
- solution/solve.sh solves it, run in the container's working folder.
- tests/test.sh runs afterwards, from /tests, and writes 1 or 0 to /logs/verifier/reward.txt.

Rules:
1. Write the instruction, the solution and the tests anew, and the fixtures and Dockerfile to match.
2. The tests require nothing that the instruction does not ask for.
3. The solution scores 1 every time. Doing nothing scores 0. So does a file with wrong contents.
4. Neither the tests nor the solution may be in environment/.
5. Keep the Dockerfile's FROM lines. Put new COPY lines last. The solution and the tests have no network.

Answer with each new or changed file in full, like this, and nothing after the last line:
=== FILE instruction.md ===
its text
=== FILE solution/solve.sh ===
its text
=== DELETE environment/unwanted.txt ===
{END}
A file that you leave out stays as it is."""

_GOAL_BY_CHANGE = {
    "increase": "Make this task harder: more constraints, edge cases, larger fixtures or a stricter output.",
    "reduce": (
        "Make this task easier, as a bridge to it: keep its core skill, and drop what is secondary. "
        "Change environment/ too, with simpler fixtures or with part of the work done."
    ),
    "diversify": "Write a task that is as hard as this one, with new fixtures or a neighbouring requirement.",
}
_GOAL_BY_DIRECTION = {
    "in_depth": "Stay with the same skills.",
    "in_breadth": "Move towards an adjacent skill.",
}
_GOAL_BY_BASELINE = {
    "few-shot": "This task is an example. Write another of the same kind.",
    "self-instruct": "Think of a new task, unlike this one, that its container could hold, and write it.",
}
_EVOL_INSTRUCT_GOALS = {
    "in_depth": "Evolve this task into a more complex one, by adding a constraint or a step of reasoning.",
    "in_breadth": "Evolve this task into a rarer and no easier one from the same domain.",
}


def build_request(task: Task, action: Action, added_skills: Sequence[str], method: Method) -> str:
    """Return the first request: the task's files, and how to change them."""
    if method == "evol-instruct":
        goal = _EVOL_INSTRUCT_GOALS[action.direction]
    elif method in _GOAL_BY_BASELINE:
        goal = _GOAL_BY_BASELINE[method]
    else:
        goal = f"{_GOAL_BY_CHANGE[action.change]} {_GOAL_BY_DIRECTION[action.direction]}"
    if added_skills:
        goal += f" It must also call for these skills: {', '.join(added_skills)}."
    return f"{render_task(task)}\n{END}\n\n{goal}"


def build_repair_request(objections: str) -> str:
    return (
        f"That was refused: {objections}\n\nAnswer again, whole: every file that differs from the first task."
    )


def render_task(task: Task) -> str:
    """Return the files that the model may change, in the format of its reply.

    The instruction and the scripts come first, in case there is no room for all the fixtures.
    """
    files = [path for path in list_task_entries(task.folder) if path.is_file()]
    names = [path.relative_to(task.folder).as_posix() for path in files]
    names = sorted(filter(is_writable, names), key=lambda name: (_is_fixture(name), not name.endswith(".md")))

    blocks = []
    room = _MAX_TASK_BYTES
    for name in names:
        if room <= 0:
            blocks.append("(and more files)")
            break
        max_bytes = _MAX_FIXTURE_BYTES if _is_fixture(name) else _MAX_SCRIPT_BYTES
        block = f"=== FILE {name} ===\n{_read_excerpt(task.folder / name, min(max_bytes, room))}"
        blocks.append(block)
        room -= len(block)
    return "\n".join(blocks)


def _read_excerpt(path: Path, max_bytes: int) -> str:
    with path.open("rb") as file:
        data = file.read(max_bytes)
    if b"\0" in data:
        return "(binary)"
    unread_bytes = path.stat().st_size - len(data)
    notice = f"\n({unread_bytes:,} more bytes)" if unread_bytes else ""
    return decode(data).rstrip() + notice


def _is_fixture(name: str) -> bool:
    return name.startswith("environment/") and name != "environment/Dockerfile"

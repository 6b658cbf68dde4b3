"""What the writing model is told."""

from collections.abc import Sequence

from lorimer.core.text import decode
from lorimer.curriculum.actions import Action, Method
from lorimer.synthesis.writers.model.replies import END, is_writable
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.task import Task

_FIXTURE_BYTES, _SCRIPT_BYTES, _TASK_BYTES = 1500, 16_000, 48_000

RULES = f"""You write tasks that train a terminal agent. A task is a folder:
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

_CHANGES = {
    "increase": "Make this task harder: more constraints, edge cases, larger fixtures or a stricter output.",
    "reduce": (
        "Make this task easier, as a bridge to it: keep its core skill, and drop what is secondary. "
        "Change environment/ too, with simpler fixtures or with part of the work done."
    ),
    "diversify": "Write a task that is as hard as this one, with new fixtures or a neighbouring requirement.",
}
_DIRECTIONS = {"in_depth": "Stay with the same skills.", "in_breadth": "Move towards an adjacent skill."}
_BASELINES = {
    "few-shot": "This task is an example. Write another of the same kind.",
    "self-instruct": "Think of a new task, unlike this one, that its container could hold, and write it.",
}
_EVOLVING = {
    "in_depth": "Evolve this task into a more complex one, by adding a constraint or a step of reasoning.",
    "in_breadth": "Evolve this task into a rarer and no easier one from the same domain.",
}


def request_for(task: Task, action: Action, skills: Sequence[str], method: Method) -> str:
    aim = _BASELINES.get(method) or f"{_CHANGES[action.change]} {_DIRECTIONS[action.direction]}"
    aim = _EVOLVING[action.direction] if method == "evol-instruct" else aim
    aim += f" It must also call for these skills: {', '.join(skills)}." if skills else ""
    return f"{shown(task)}\n{END}\n\n{aim}"


def repair_for(complaint: str) -> str:
    return (
        f"That was refused: {complaint}\n\nAnswer again, whole: every file that differs from the first task."
    )


def shown(task: Task) -> str:
    """Its scripts come first, in case there is no room for all its fixtures."""
    paths = {
        path.relative_to(task.folder).as_posix(): path
        for path in list_task_entries(task.folder)
        if path.is_file()
    }
    blocks, room = [], _TASK_BYTES
    for name in sorted(
        filter(is_writable, paths), key=lambda name: (_is_fixture(name), not name.endswith(".md"))
    ):
        most = min(_FIXTURE_BYTES if _is_fixture(name) else _SCRIPT_BYTES, room)
        if most <= 0:
            blocks.append("(and more files)")
            break
        with paths[name].open("rb") as file:
            data = file.read(most)
        left = paths[name].stat().st_size - len(data)
        text = (
            "(binary)"
            if b"\0" in data
            else decode(data).rstrip() + (f"\n({left:,} more bytes)" if left else "")
        )
        blocks.append(f"=== FILE {name} ===\n{text}")
        room -= len(blocks[-1])
    return "\n".join(blocks)


def _is_fixture(name: str) -> bool:
    return name.startswith("environment/") and name != "environment/Dockerfile"

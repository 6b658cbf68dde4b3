"""Both sides sample 8 replies to each of 6 one-command tasks, score them, and take one update."""

from itertools import cycle

from benchmarks.peer import WORK
from lorimer.core.seeds import derive_seed
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.space import TRAIN_HARNESSES, parse_levels
from lorimer.rollout.episode import Assignment
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.harbor.reader import load_task

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = WORK / "step" / "model"
TASKS = 6
GROUP_SIZE = 8
UNTIMED_STEPS = 1
TIMED_STEPS = 3
LEARNING_RATE = 1e-6
EPISODE = EpisodeConfig(max_turns=1, reply_tokens=28)
SANDBOX = SandboxConfig(command_seconds=3)

_FAMILIES = ("create-file", "copy-file", "move-file", "delete-file", "sort-lines", "filter-lines")
# TRL's trainer makes one call an episode, so these are the harnesses that do not ask for a plan first.
_HARNESSES = [name for name in TRAIN_HARNESSES if parse_levels(name)["W"] == 0]


def groups(purpose: str, count: int, size: int) -> list[list[Assignment]]:
    groups_of_episodes = []
    specs = generate_specs(_FAMILIES, count, 1, 0, "train", derive_seed(purpose))
    harnesses = cycle(_HARNESSES)
    for index, settings in enumerate(specs):
        if index % len(_FAMILIES) == 0:
            next(harnesses)  # so that a family meets another harness each time
        folder = WORK / "step" / "tasks" / settings.name
        harness = next(harnesses)
        write_task(settings, folder)
        task = load_task(folder)
        seed = settings.seed
        groups_of_episodes.append(
            [Assignment(settings.name, task, harness, seed, seed + attempt) for attempt in range(size)]
        )
    return groups_of_episodes


def steps() -> list[list[list[Assignment]]]:
    all_groups = groups("steps", TASKS * (UNTIMED_STEPS + TIMED_STEPS), GROUP_SIZE)
    return [all_groups[start : start + TASKS] for start in range(0, len(all_groups), TASKS)]

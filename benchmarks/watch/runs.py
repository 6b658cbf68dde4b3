"""This module writes a run of any size without a model. Its transcripts quote Python's library."""

import random
import sysconfig
from pathlib import Path

from benchmarks.report.made_up import begin
from lorimer.config.whole import Config
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import CAUGHT, Batch, Episode
from lorimer.core.records.steps import StepMetrics
from lorimer.core.records.texts import TranscriptMessage
from lorimer.runs import outputs

# One episode in a thousand has this phrase.
RARE_PHRASE = "zugzwang at the 11th hour"
CHARACTERS_PER_TOKEN = 4

_GROUP_SIZE = 8
_GROUPS_PER_STEP = 25
_TASKS = 5000
_MESSAGES = 8
_CALL = ModelCall(parent=None, added_token_ids=[1], completion_token_ids=[2], logprobs=[-0.5])


def write_run(folder: Path, episodes: int, tokens: int) -> None:
    """Write a run that is in its first round, with that many episodes of that many tokens each."""
    steps = episodes // (_GROUP_SIZE * _GROUPS_PER_STEP)
    train = {"steps": steps + 1, "tasks_per_step": _GROUPS_PER_STEP, "group_size": _GROUP_SIZE}
    run = begin(folder, Config.model_validate({"model": "made-up", "rounds": 1, "train": train}))
    rollout = run.graph.unit("rollout", 1)
    training = run.graph.unit("train", 1)
    for unit in run.graph.units[: run.graph.units.index(rollout)]:
        run.ledger.run_once(unit, lambda: None)
    run.ledger.begin(rollout)
    run.ledger.begin(training)

    maker = _EpisodeMaker(tokens, run.harnesses.train)
    for step in range(1, steps + 1):
        groups = [maker.make_group(skill=step / steps) for _ in range(_GROUPS_PER_STEP)]
        run.save_batch(run.batch_key(1, step), Batch(groups=groups, seconds=40 + step % 7))
        update = StepMetrics(entropy=2 - step / steps, gradient_norm=1 + step % 3, tokens_computed=9000)
        run.save(training / outputs.update_name(step), update)


class _EpisodeMaker:
    def __init__(self, tokens: int, harnesses: list[str]) -> None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._library = "".join(path.read_text(errors="replace") for path in sources)
        self._length = tokens * CHARACTERS_PER_TOKEN // _MESSAGES
        self._harnesses = harnesses
        self._random = random.Random(0)
        self._made = 0

    def make_group(self, skill: float) -> list[Episode]:
        task = self._random.randrange(_TASKS)
        harness = self._random.choice(self._harnesses)
        chance = 0.2 + 0.6 * skill if task % 100 else 0
        return [self._make_episode(f"task-{task}", harness, chance) for _ in range(_GROUP_SIZE)]

    def _make_episode(self, task: str, harness: str, chance: float) -> Episode:
        self._made += 1
        texts = [self._make_text() for _ in range(_MESSAGES)]
        if self._made % 1000 == 0:
            texts[-1] += f" {RARE_PHRASE}"
        roles = ["system", "user", *["assistant", "tool"] * _MESSAGES]

        is_caught = self._made % 5000 == 0
        parts = {"correct": float(self._random.random() < chance), "length": -0.1 * self._random.random()}
        return Episode(
            task=task,
            harness=harness,
            reward=0 if is_caught else sum(parts.values()),
            parts=parts,
            ending=CAUGHT if is_caught else "finished",
            seconds=60 * self._random.random(),
            calls=[_CALL],
            transcript=[TranscriptMessage(role=roles[index], text=text) for index, text in enumerate(texts)],
        )

    def _make_text(self) -> str:
        """Real transcripts keep bringing new words, such as hashes, so each text ends with one."""
        start = self._random.randrange(len(self._library) - self._length)
        return f"{self._library[start : start + self._length]} {self._random.getrandbits(48):x}"

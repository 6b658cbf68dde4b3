"""This module writes a finished run of any size, without a model. The report's tests use it too."""

import random
import string
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import CAUGHT, Batch, Episode, LostEpisode
from lorimer.core.records.steps import StepMetrics
from lorimer.core.records.tasks import PassRate, PoolTask, SkippedTask
from lorimer.core.records.texts import Evidence, TranscriptMessage
from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import Choice
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.harness.whitebox.space import parse_levels
from lorimer.pipeline.episodes.assignments import list_evaluated_harness_sets
from lorimer.rollout.schedule import cycle_pairs
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from lorimer.store.ledger import WorkUnit

_TURNS = 4
_TOKENS = range(50_000)


def begin(folder: Path, config: Config) -> Run:
    file = outputs.RunFile(
        id="made-up",
        config=config,
        model_fingerprint="",
        model_revision=None,
        tasks_fingerprint="",
        harnesses=resolve_harnesses(config.harness, config.seed, config.promotion.targets),
    )
    store = FolderStore(str(folder))
    save(store, outputs.RUN_FILE, file)
    return Run(store)


class MadeUp:
    """The model gets better with each round, and opaque tool names hurt it. `mark` is in every text."""

    def __init__(self, folder: Path, config: Config, mark: str = "") -> None:
        self.run = begin(folder, config)
        self._mark = mark
        self._rng = random.Random(config.seed)
        self._words = ["".join(self._rng.choices(string.ascii_lowercase, k=7)) for _ in range(20_000)]
        self._train = self._tasks("train", config.builtin.count)
        self._held_out = self._tasks("held", config.builtin.held_out)
        self._ease = {task.name: self._rng.uniform(-0.3, 0.3) for task in self._train + self._held_out}

    def fill(self) -> Run:
        run = self.run
        graph = self.run.graph
        skipped = [SkippedTask(name=f"broken{self._mark}", problems=[self._text(8)])]
        split = outputs.Split(train=self._train, held_out=self._held_out, skipped=skipped)
        run.ledger.run_once(graph.tasks, lambda: run.save(graph.tasks / outputs.SPLIT, split))
        self._evaluate(0)
        run.ledger.run_once(graph.probes, lambda: run.save(graph.probes / outputs.PASS_RATES, self._rates(0)))
        for number in range(1, graph.rounds + 1):
            for stage in (self._rewrite, self._train_round, self._evaluate):
                stage(number)
        return run

    def _rewrite(self, number: int) -> None:
        run = self.run
        rates = self._rates(number - 1).tasks
        action = Action("increase", "in_depth")
        choices = [
            Choice(
                task=name,
                action="keep" if index % 2 else "increase",
                direction=None if index % 2 else "in_depth",
                score=1,
                pass_rate=rate.mean,
                predicted_pass_rate=0.5,
                added_skills=[],
                reason=self._text(6),
            )
            for index, (name, rate) in enumerate(rates.items())
        ]
        rewrites = [
            outputs.Rewrite(
                parent=name,
                action=action,
                child=f"{name}-{number}" if index % 5 else None,
                technique="model" if index % 5 else None,
                failures=[] if index % 5 else [f"the oracle scores 0: {self._text(20)}"],
                before=rates[name],
                after=PassRate(attempts=4, reward_sum=2),
            )
            for index, name in enumerate(list(rates)[::2])
        ]
        diffs = {
            rewrite.parent: f"=== instruction.md\n-{self._text(30)}\n+{self._text(40)}"
            for rewrite in rewrites
            if rewrite.child
        }
        planning, writing = (run.graph.unit(stage, number) for stage in ("curriculum", "synthesis"))
        plan = outputs.Plan(objective=0, choices=choices, unrewritable=[])
        run.ledger.run_once(planning, lambda: run.save(planning / outputs.PLAN, plan))
        run.ledger.begin(writing)
        run.save(writing / outputs.DIFFS, outputs.Diffs(texts=diffs))
        run.save(writing / outputs.POOL, outputs.Pool(tasks=self._train, rewrites=rewrites, pass_rates=rates))
        run.ledger.finish(writing, seconds=60)

    def _train_round(self, number: int) -> None:
        run = self.run
        train = self.run.config.train
        rng = self._rng
        rollout, training = (run.graph.unit(stage, number) for stage in ("rollout", "train"))
        run.ledger.begin(rollout)
        run.ledger.begin(training)
        for step in range(1, train.steps + 1):
            pairs = [
                (rng.choice(self._train), rng.choice(run.harnesses.train))
                for _ in range(train.tasks_per_step)
            ]
            skill = number - 1 + step / train.steps
            groups = [[self._episode(*pair, skill) for _ in range(train.group_size)] for pair in pairs]
            run.save_batch(run.batch_key(number, step), Batch(groups=groups, seconds=40))
            update = StepMetrics(
                loss=0, logprob_gap=0, tokens_computed=9000, tokens_unpacked=90_000, seconds=15
            )
            run.save(training / outputs.update_name(step), update)
        run.save(rollout / outputs.PASS_RATES, self._rates(number))
        run.ledger.finish(rollout)
        run.ledger.finish(training)

    def _evaluate(self, number: int) -> None:
        self._score(self.run.graph.checkpoint_after(number).scored_by, skill=number)

    def _score(self, step: WorkUnit, skill: float) -> None:
        run = self.run
        groups = [
            [self._episode(*pair, skill)]
            for side in list_evaluated_harness_sets(run)
            for _, pair in zip(
                range(run.config.evaluation.episodes), cycle_pairs(self._held_out, side), strict=False
            )
        ]
        (lost,) = groups.pop()
        batch = Batch(groups=groups, lost=[LostEpisode(task=lost.task, harness=lost.harness)], seconds=200)
        run.ledger.run_once(step, lambda: run.save_batch(step / outputs.EPISODES, batch))

    def _episode(self, task: PoolTask, harness: str, skill: float) -> Episode:
        rng = self._rng
        chance = self._chance(task, skill) - 0.25 * (parse_levels(harness).get("T", 2) == 2)
        roles = ["system", "user", *["assistant", "tool"] * _TURNS]
        has_passed = rng.random() < chance
        is_caught = not has_passed and task.name.startswith("held-2")
        return Episode(
            task=task.name,
            harness=harness,
            reward=float(has_passed),
            ending=CAUGHT if is_caught else "finished",
            evidence=Evidence(
                problem=f"{task.name} never ran" if is_caught else "",
                output=task.name,
                tests={task.name: "passed" if has_passed else "failed"},
                diff=f"--- /dev/null\n+++ /app/note\n+{task.name}",
            ),
            calls=[
                ModelCall(
                    parent=index - 1 if index else None,
                    added_token_ids=rng.choices(_TOKENS, k=60),
                    completion_token_ids=rng.choices(_TOKENS, k=20),
                    logprobs=[-0.123456] * 20,
                )
                for index in range(_TURNS)
            ],
            transcript=[TranscriptMessage(role=role, text=self._text(25)) for role in roles],
        )

    def _chance(self, task: PoolTask, skill: float) -> float:
        return min(0.35 + 0.45 * skill / self.run.graph.rounds + self._ease[task.name], 1)

    def _rates(self, skill: int) -> outputs.PassRates:
        return outputs.PassRates(
            tasks={
                task.name: PassRate(attempts=4, reward_sum=4 * self._chance(task, skill))
                for task in self._train
            }
        )

    def _tasks(self, prefix: str, count: int) -> list[PoolTask]:
        return [
            PoolTask(name=f"{prefix}-{index}{self._mark}", digest=f"{prefix}{index}")
            for index in range(count)
        ]

    def _text(self, words: int) -> str:
        return " ".join([self._mark, *self._rng.choices(self._words, k=words)]).strip()

"""Reading a run: its settings, and whatever its stages have written so far."""

import os
from collections.abc import Iterator
from itertools import count, takewhile
from typing import TYPE_CHECKING, TypeVar

from lorimer.config.whole import Config
from lorimer.core.errors import Damaged, InputError
from lorimer.core.records import Batch, Document, PassRate, PoolTask, StepMetrics
from lorimer.core.redaction import register_secret
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import HarnessScore, score_by_harness
from lorimer.runs import outputs
from lorimer.runs.graph import Graph
from lorimer.runs.own_files import OwnFiles
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists, save
from lorimer.store.ledger import JOURNAL, Ledger, WorkUnit
from lorimer.store.locations import is_remote, make_absolute
from lorimer.tasks.files.contents import has_digest
from lorimer.tasks.sources.legacy import load_stored_task
from lorimer.tasks.sources.stored import StoredTasks
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.collect import Journal

D = TypeVar("D", bound=Document)


def configured_tracking_uri(config: Config) -> str | None:
    return config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


class Run:
    def __init__(self, store: Store) -> None:
        if not store.exists(outputs.RUN_FILE):
            raise InputError(f"{store.locate()} holds no run")
        self.store = store
        self.file = load(store, outputs.RUN_FILE, outputs.RunFile)
        self.config = self.file.config
        self.harnesses = self.file.harnesses
        self._name_secrets()
        self.own_files = OwnFiles(store)
        self.ledger = Ledger(store, self.own_files.clear_step)
        self.stored_tasks = StoredTasks(store)
        self._tasks: dict[str, Task] = {}
        self._rewrites: dict[str, list[outputs.Rewrite]] = {}
        self.cutoff = load_if_exists(store, outputs.CUTOFF, outputs.Cutoff)
        self.graph = Graph(self.file, self.cutoff)

    def _name_secrets(self) -> None:
        """Have the run's secrets masked in whatever this process shows of it."""
        sandbox = self.config.sandbox
        of_recipes = [name for recipe in self.harnesses.recipes.values() for name in recipe.secrets]
        for name in (*of_recipes, *sandbox.verifier_secrets, *sandbox.host_variables):
            register_secret(name)

    def reload_cutoff(self) -> None:
        """Another stage may have ended the training since this was opened."""
        if self.cutoff is None and (cutoff := load_if_exists(self.store, outputs.CUTOFF, outputs.Cutoff)):
            self.graph, self.cutoff = Graph(self.file, cutoff), cutoff

    def last_step(self, number: int) -> int:
        self.reload_cutoff()
        return self.cutoff.steps if self.cutoff and self.cutoff.round == number else self.config.train.steps

    @property
    def location(self) -> str:
        return make_absolute(self.store.locate())

    @property
    def tracking_uri(self) -> str | None:
        database = make_absolute(self.store.locate("mlflow.db"))
        return configured_tracking_uri(self.config) or (
            None if is_remote(database) else f"sqlite:///{database}"
        )

    @property
    def base_model(self) -> str:
        return self.file.base_model

    @property
    def last_model(self) -> str:
        return (
            make_absolute(self.store.locate(outputs.MODEL)) if self.file.goal == "train" else self.base_model
        )

    @property
    def has_model(self) -> bool:
        """Whether RUN/model holds weights. Retention leaves the folder if its user has files there."""
        return any(name.endswith(".safetensors") for name in self.store.names(outputs.MODEL))

    @property
    def generation(self) -> int:
        return self.file.generation

    @property
    def seen_harnesses(self) -> list[str]:
        return [*(self.harnesses.train if self.file.goal == "train" else ()), *self.file.seen_before]

    @property
    def labels(self) -> dict[str, str]:
        """For what it starts on a cluster."""
        return {"app.kubernetes.io/instance": self.file.id}

    def load(self, key: str, kind: type[D]) -> D:
        return load(self.store, key, kind)

    def save(self, key: str, document: Document) -> None:
        self._rewrites.pop(key, None)
        save(self.store, key, document, indent=None if isinstance(document, Batch | BatchScores) else 1)

    def save_batch(self, key: str, batch: Batch) -> None:
        self.save(outputs.scores_key(key), BatchScores.from_batch(batch))
        self.save(key, batch)

    def open_journal(self, step: WorkUnit, name: object) -> "Journal":
        from lorimer.rollout.collect import Journal

        return Journal(self.store, step / f"{JOURNAL}/{name}")

    def load_scores(self, batch_key: str) -> BatchScores:
        return self.load(outputs.scores_key(batch_key), BatchScores)

    def task(self, entry: PoolTask) -> Task:
        if (digest := entry.digest) not in self._tasks:
            folder = self.stored_tasks.folder(digest)
            if folder is None or not has_digest(folder, digest):
                raise Damaged(self.store.locate(f"tasks/{digest}"), f"it is no longer the task {entry.name}")
            self._tasks[digest] = load_stored_task(folder)
        return self._tasks[digest]

    def split(self) -> outputs.Split:
        return self.load(self.graph.tasks / outputs.SPLIT, outputs.Split)

    def pool(self, number: int) -> list[PoolTask]:
        """The tasks that a round trains on. Round 0 gives the seeds."""
        if number == 0:
            return self.split().train
        return self.load_synthesis(number).tasks

    def load_synthesis(self, number: int) -> outputs.Pool:
        return self.load(self.graph.step("synthesis", number) / outputs.POOL, outputs.Pool)

    def rewrites_before(self, number: int) -> list[outputs.Rewrite]:
        """Remembered, since every round asks."""
        keys = [self.graph.step("synthesis", at) / outputs.POOL for at in range(1, number)]
        for key in set(keys) - self._rewrites.keys():
            self._rewrites[key] = self.load(key, outputs.Pool).rewrites
        return [one for key in keys for one in self._rewrites[key]]

    def candidates(self, number: int) -> list[PoolTask]:
        """For the round after it: its tasks, and the retired ones."""
        return self.pool(number) + (self.load_synthesis(number).retired if number else [])

    def tasks_easiest_first(self, number: int) -> dict[str, Task]:
        """The same, as writers want them."""
        rates = self.pass_rates(number)
        entries = sorted(
            self.candidates(number), key=lambda entry: -(rates.get(entry.name, PassRate()).mean or 0)
        )
        return {entry.name: self.task(entry) for entry in entries}

    def pass_rates(self, number: int) -> dict[str, PassRate]:
        """What is known of each task when a round has ended."""
        step = self.graph.step("rollout", number) if number else self.graph.probes
        return self.load(step / outputs.PASS_RATES, outputs.PassRates).tasks

    def batch_key(self, number: int, step: int) -> str:
        return self.graph.step("rollout", number) / outputs.batch_name(step)

    def batch_count(self, number: int) -> int:
        if not self.ledger.has_begun(self.graph.step("rollout", number)):
            return 0
        return len(list(takewhile(self.store.exists, (self.batch_key(number, step) for step in count(1)))))

    def load_round_scores(self, number: int) -> Iterator[BatchScores]:
        return (self.load_scores(self.batch_key(number, at + 1)) for at in range(self.batch_count(number)))

    def trained_harnesses(self, rounds: int) -> list[str]:
        """Those that it has learnt under, in the warm start and that many rounds."""
        sheets = [sheet for at in range(rounds) for sheet in self.load_round_scores(at + 1)]
        if (step := self.graph.warm_start) and self.ledger.is_done(step):
            sheets.append(self.load_scores(step / outputs.DEMONSTRATIONS))
        used = {episode.harness for sheet in sheets for episode in sheet.episodes}
        return [name for name in self.harnesses.train if name in used]

    def updates(self, step: WorkUnit) -> list[StepMetrics]:
        keys = (step / outputs.update_name(at) for at in count(1))
        found = takewhile(self.store.exists, keys) if self.ledger.has_begun(step) else ()
        return [self.load(key, StepMetrics) for key in found]

    def scores(self) -> dict[str, BatchScores]:
        """Held-out episodes of each checkpoint that has been scored, in order."""
        return {
            checkpoint.name: self.load_scores(checkpoint.scored_by / outputs.EPISODES)
            for checkpoint in self.graph.checkpoints
            if self.ledger.is_done(checkpoint.scored_by)
        }

    def scored(self) -> dict[str, ScoredCheckpoint]:
        sheets = self.scores()
        tasks = self.split().held_out if sheets else []
        about = {
            "seen": self.seen_harnesses,
            "space": self.harnesses.space,
            "episode": self.config.episode,
            "builds": self.harnesses.builds,
        }
        return {
            name: ScoredCheckpoint(checkpoint=name, sheet=sheet, tasks=tasks, **about)
            for name, sheet in sheets.items()
        }

    def evaluations(self) -> list[HarnessScore]:
        seen, builds = self.seen_harnesses, self.harnesses.builds
        return [
            row
            for name, sheet in self.scores().items()
            for row in score_by_harness(name, sheet.episodes, seen, builds)
        ]

"""This module opens a stored run: its settings, and whatever its stages have written so far."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import count, takewhile
from typing import TYPE_CHECKING, TypeVar

from lorimer.config.whole import Config
from lorimer.core.errors import Damaged, InputError
from lorimer.core.records import Document
from lorimer.core.records.episodes import Batch, BatchOf
from lorimer.core.records.steps import StepMetrics
from lorimer.core.records.tasks import PassRate, PoolTask
from lorimer.core.redaction import register_secret
from lorimer.core.tokens import BatchTokens
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import HarnessScore, score_by_harness
from lorimer.reward.function.code import RewardCode, read_reward_code
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.settings import RewardConfig
from lorimer.runs import outputs
from lorimer.runs.graph import Graph
from lorimer.runs.own_files import OwnFiles
from lorimer.store.base import Store
from lorimer.store.batches.index import BatchIndex
from lorimer.store.documents import DocumentCache, load, load_if_exists, save
from lorimer.store.ledger import JOURNAL, MANIFEST, Ledger, WorkUnit
from lorimer.store.locations import is_remote, make_absolute
from lorimer.tasks.files.contents import has_digest
from lorimer.tasks.sources.legacy import load_stored_task
from lorimer.tasks.sources.stored import StoredTasks
from lorimer.tasks.sources.stored_rows import StoredRows
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.journal import Journal

D = TypeVar("D", bound=Document)


def configured_tracking_uri(config: Config) -> str | None:
    """Return the MLflow that the user has named, in the config or in the environment."""
    return config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


class Run:
    """A Run reads and writes the documents in one run's store. Rounds and steps are numbered from 1."""

    def __init__(self, store: Store) -> None:
        if not store.exists(outputs.RUN_FILE):
            raise InputError(f"{store.locate()} holds no run")
        self.store = store
        self.file = load(store, outputs.RUN_FILE, outputs.RunFile)
        self.config = self.file.effective_config
        self.harnesses = self.file.harnesses
        self._register_secrets()

        self.own_files = OwnFiles(store)
        self.ledger = Ledger(store, self.own_files.clear_unit)
        self.judge_meter = JudgeMeter(store)
        self.stored_tasks = StoredTasks(store)
        self.stored_rows = StoredRows(store, self.stored_tasks)
        self.cutoff = load_if_exists(store, outputs.CUTOFF, outputs.Cutoff)
        self.graph = Graph(self.file, self.cutoff)

        self._task_lists = DocumentCache(store)  # These are read often, and may list 50,000 rows.
        self._tasks_by_digest: dict[str, Task] = {}
        self._rewrites_by_key: dict[str, list[outputs.Rewrite]] = {}

    def _register_secrets(self) -> None:
        """Have the run's secrets masked in whatever this process shows of it."""
        sandbox = self.config.sandbox
        recipe_secrets = [name for recipe in self.harnesses.recipes.values() for name in recipe.secrets]
        for name in (*recipe_secrets, *sandbox.verifier_secrets, *sandbox.host_variables):
            register_secret(name)
        if self.config.reward.judge.api_key_env:
            register_secret(self.config.reward.judge.api_key_env)

    # What the run is

    @property
    def location(self) -> str:
        return make_absolute(self.store.locate())

    @property
    def reward_config(self) -> RewardConfig:
        """The run's reward. Its function is the run's own copy, and not the file that its user may edit."""
        folder = f"{self.location}/{outputs.REWARD}/{self.file.reward_fingerprint}"
        return self.config.reward.with_function_in(folder)

    @cached_property
    def reward_code(self) -> RewardCode | None:
        """The files of the run's reward function, if it has one."""
        code = read_reward_code(self.reward_config)
        if code and code.fingerprint != self.file.reward_fingerprint:
            raise InputError(
                f"{self.reward_config.function} is not the reward function that the run began with; "
                "launch the run again, which restores that copy"
            )
        return code

    @property
    def tracking_uri(self) -> str | None:
        """The user's MLflow, or else a database in the run's folder. A run in S3 has no such default."""
        configured = configured_tracking_uri(self.config)
        if configured:
            return configured
        database = make_absolute(self.store.locate("mlflow.db"))
        return None if is_remote(database) else f"sqlite:///{database}"

    @property
    def base_model(self) -> str:
        return self.file.base_model

    @property
    def first_model(self) -> str:
        """The location of the checkpoint `base`: the base model, or the copy of an earlier run's weights."""
        made_by = self.graph.checkpoints[0].made_by
        return make_absolute(self.store.locate(made_by / outputs.MODEL)) if made_by else self.base_model

    @property
    def last_model(self) -> str:
        """The model that a later run continues from: the published one, or the base if this trains none."""
        if self.file.goal != "train":
            return self.base_model
        return make_absolute(self.store.locate(outputs.MODEL))

    @property
    def has_model(self) -> bool:
        """Whether RUN/model holds weights. Retention leaves the folder if its user has files there."""
        return any(name.endswith(".safetensors") for name in self.store.names(outputs.MODEL))

    @property
    def generation(self) -> int:
        """How many runs came before this one."""
        return self.file.generation

    @property
    def seen_harnesses(self) -> list[str]:
        """The harnesses that this run trains under, and those that its base model was trained under."""
        trained_here = self.harnesses.train if self.file.goal == "train" else []
        return [*trained_here, *self.file.seen_before]

    @property
    def labels(self) -> dict[str, str]:
        """The Kubernetes labels of whatever the run starts on a cluster."""
        return {"app.kubernetes.io/instance": self.file.id}

    def reload_cutoff(self) -> None:
        """Take in a cutoff that another stage has written since this run was opened."""
        if self.cutoff:
            return
        cutoff = load_if_exists(self.store, outputs.CUTOFF, outputs.Cutoff)
        if cutoff:
            self.graph = Graph(self.file, cutoff)
            self.cutoff = cutoff

    def last_step(self, round_number: int) -> int:
        """Return a round's last step, which is `train.steps` unless a limit has cut the round short."""
        self.reload_cutoff()
        if self.cutoff and self.cutoff.round == round_number:
            return self.cutoff.steps
        return self.config.train.steps

    def load_inheritance(self) -> outputs.Inheritance:
        """Return how the run uses an earlier run's checkpoint. It is empty for a run that copies none."""
        unit = self.graph.inherited
        return self.load(unit / outputs.INHERITANCE, outputs.Inheritance) if unit else outputs.Inheritance()

    def find_reference_key(self) -> str | None:
        """Return the key of the model that RL began from, or None if that is the base model.

        The KL term holds the policy to that model, and a LoRA adapter is trained on top of it.
        """
        made_by = self.graph.checkpoint_after(0).made_by
        if made_by is None:
            return None
        if made_by is self.graph.inherited:
            return self.load_inheritance().reference_key
        return made_by / outputs.MODEL

    # Documents

    def load(self, key: str, kind: type[D]) -> D:
        return load(self.store, key, kind)

    def save(self, key: str, document: Document) -> None:
        self._rewrites_by_key.pop(key, None)
        is_large = isinstance(document, BatchOf | BatchScores)
        save(self.store, key, document, indent=None if is_large else 1)

    # Tasks

    def task(self, entry: PoolTask) -> Task:
        """Return the stored task for an entry of a pool. The first call checks it against its digest."""
        digest = entry.digest
        if entry.is_row:
            return self.stored_rows.task(entry.name, digest)
        if digest not in self._tasks_by_digest:
            folder = self.stored_tasks.folder(digest)
            if folder is None or not has_digest(folder, digest):
                raise Damaged(self.store.locate(f"tasks/{digest}"), f"it is no longer the task {entry.name}")
            self._tasks_by_digest[digest] = load_stored_task(folder)
        return self._tasks_by_digest[digest]

    def load_split(self) -> outputs.Split:
        """Return the division of the run's tasks into seed tasks and held-out ones."""
        return self._task_lists.load(self.graph.tasks / outputs.SPLIT, outputs.Split)

    def load_pool(self, round_number: int) -> list[PoolTask]:
        """Return the tasks that a round trains on. Round 0 gives the seed tasks."""
        if round_number == 0:
            return self.load_split().train
        return self.load_synthesis(round_number).tasks

    def load_synthesis(self, round_number: int) -> outputs.Pool:
        """Return all that a round's synthesis stage recorded: its pool, rewrites and pass rates."""
        return self._task_lists.load(self.graph.unit("synthesis", round_number) / outputs.POOL, outputs.Pool)

    def rewrites_before(self, round_number: int) -> list[outputs.Rewrite]:
        """Return the rewrites of all earlier rounds. They are cached, because every round asks for them."""
        rewrites = []
        for earlier_round in range(1, round_number):
            key = self.graph.unit("synthesis", earlier_round) / outputs.POOL
            if key not in self._rewrites_by_key:
                self._rewrites_by_key[key] = self.load(key, outputs.Pool).rewrites
            rewrites += self._rewrites_by_key[key]
        return rewrites

    def load_candidates(self, round_number: int) -> list[PoolTask]:
        """Return the tasks that the next round chooses from: this round's, and its retired ones."""
        if round_number == 0:
            return self.load_pool(0)
        pool = self.load_synthesis(round_number)
        return pool.tasks + pool.retired

    def tasks_easiest_first(self, round_number: int) -> dict[str, Task]:
        """Return the candidates by name, from the highest pass rate down, as writers want them."""
        return self.sort_easiest_first(self.load_candidates(round_number), self.load_pass_rates(round_number))

    def sort_easiest_first(self, entries: list[PoolTask], rates: dict[str, PassRate]) -> dict[str, Task]:
        """Return the tasks of these entries by name, from the highest pass rate down."""
        ordered = sorted(entries, key=lambda entry: rates.get(entry.name, PassRate()).mean or 0, reverse=True)
        return {entry.name: self.task(entry) for entry in ordered}

    def load_pass_rates(self, round_number: int) -> dict[str, PassRate]:
        """Return what is known of each task when a round has ended. Round 0 gives the probes' results."""
        unit = self.graph.unit("rollout", round_number) if round_number else self.graph.probes
        return self.load(unit / outputs.PASS_RATES, outputs.PassRates).tasks

    # Batches and steps

    def batch_key(self, round_number: int, step: int) -> str:
        return self.graph.unit("rollout", round_number) / outputs.batch_name(step)

    def batch_count(self, round_number: int) -> int:
        """Return how many of a round's batches are stored. Those made from outdated inputs do not count."""
        if not self.ledger.has_begun(self.graph.unit("rollout", round_number)):
            return 0
        stored = 0
        while self.store.exists(self.batch_key(round_number, stored + 1)):
            stored += 1
        return stored

    def save_batch(self, key: str, batch: Batch | BatchIndex) -> None:
        """Store a batch with its scores. The scores go first, so that a stored batch always has them."""
        from lorimer.store.batches.writing import save_batch  # pyarrow is slow to import

        self.save(outputs.scores_key(key), BatchScores.from_batch(batch))
        save_batch(self.store, key, batch)

    def load_tokens(self, key: str) -> BatchTokens:
        """Return the rewards and tokens of the batch at this key, which are all that training needs."""
        from lorimer.store.batches.reading import load_tokens

        return load_tokens(self.store, key)

    def load_batch(self, key: str) -> Batch:
        """Return the whole of a small batch, such as a test's."""
        from lorimer.store.batches.reading import load_batch

        return load_batch(self.store, key)

    def load_scores(self, batch_key: str) -> BatchScores:
        """Return the scores of the episodes at this key, without reading their tokens."""
        return self.load(outputs.scores_key(batch_key), BatchScores)

    def load_round_scores(self, round_number: int) -> Iterator[BatchScores]:
        """Return the scores of each batch that a round has stored, in order."""
        steps = range(1, self.batch_count(round_number) + 1)
        return (self.load_scores(self.batch_key(round_number, step)) for step in steps)

    def has_scored_episodes(self) -> bool:
        """Tell whether any stored work depends on the reward."""
        store = self.store
        for unit in self.graph.units:
            journals = [unit / f"{JOURNAL}/{name}" for name in store.names(unit / JOURNAL)]
            is_done = unit != self.graph.tasks and store.exists(unit / MANIFEST)
            if is_done and unit == self.graph.inherited:
                is_done = bool(self.load_inheritance().pass_rates)  # It keeps none if the reward is new.
            if is_done or store.exists(unit / outputs.EPISODES) or any(map(store.names, journals)):
                return True
        return False

    def open_journal(self, unit: WorkUnit, name: object) -> "Journal":
        """Return a journal of that unit of work, which keeps each episode as it finishes."""
        from lorimer.rollout.journal import Journal

        return Journal(self.store, unit / f"{JOURNAL}/{name}")

    def load_step_metrics(self, unit: WorkUnit) -> list[StepMetrics]:
        """Return the metrics of each step that a train unit, or the warm start, has taken."""
        if not self.ledger.has_begun(unit):
            return []
        keys = (unit / outputs.update_name(step) for step in count(1))
        return [self.load(key, StepMetrics) for key in takewhile(self.store.exists, keys)]

    def trained_harnesses(self, rounds: int) -> list[str]:
        """Return the harnesses that the model has learnt under, in the warm start and that many rounds."""
        batches: list[BatchScores] = []
        for round_number in range(1, rounds + 1):
            batches += self.load_round_scores(round_number)
        warm_start = self.graph.warm_start
        if warm_start and self.ledger.is_done(warm_start):
            batches.append(self.load_scores(warm_start / outputs.DEMONSTRATIONS))

        used = {episode.harness for batch in batches for episode in batch.episodes}
        return [name for name in self.harnesses.train if name in used]

    # Evaluations

    def load_held_out_scores(self) -> dict[str, BatchScores]:
        """Return the held-out scores of each checkpoint that has been evaluated, in order."""
        return {
            checkpoint.name: self.load_scores(checkpoint.scored_by / outputs.EPISODES)
            for checkpoint in self.graph.checkpoints
            if self.ledger.is_done(checkpoint.scored_by)
        }

    def load_scored_checkpoints(self) -> dict[str, ScoredCheckpoint]:
        """Return each evaluated checkpoint's scores, with the conditions that a comparison needs."""
        scores_by_name = self.load_held_out_scores()
        tasks = self.load_split().held_out if scores_by_name else []
        return {
            name: ScoredCheckpoint(
                checkpoint=name,
                scores=scores,
                tasks=tasks,
                seen=self.seen_harnesses,
                space=self.harnesses.space,
                episode=self.config.episode,
                builds=self.harnesses.builds,
                reward=self.file.reward_description,
            )
            for name, scores in scores_by_name.items()
        }

    def evaluations(self) -> list[HarnessScore]:
        """Return a row for each evaluated checkpoint under each harness, as summary.json has them."""
        rows = []
        for name, scores in self.load_held_out_scores().items():
            rows += score_by_harness(name, scores.episodes, self.seen_harnesses, self.harnesses.builds)
        return rows

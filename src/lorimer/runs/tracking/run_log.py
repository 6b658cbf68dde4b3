"""This module logs a run's parameters, metrics and checkpoints to MLflow.

The store is the record and MLflow is a view of it, so logging may be repeated. A resumed run finds its MLflow
run by a tag, and leaves out the points that are already there. The points of work that was redone are
replaced.

MLflow's step is the weight version for a training metric. For a checkpoint's metric it is the checkpoint's
index, from 0 for the base model.
"""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from lorimer.config.loading import flatten_settings
from lorimer.core.records.steps import StepMetrics
from lorimer.core.redaction import redact_settings
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.summary import headline_metrics, reward_metrics
from lorimer.runs import outputs
from lorimer.runs.fixed_settings import select_fixed_settings
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.tracking.artifacts import RunArtifacts
from lorimer.runs.tracking.client import (
    Metric,
    Param,
    RunTag,
    ViewType,
    explain_errors,
    open_client,
    to_metric_name,
)
from lorimer.runs.tracking.database import MlflowDatabase
from lorimer.runs.tracking.step_metrics import (
    COMPARED_METRICS,
    build_part_metrics,
    build_step_metrics,
    metrics_differ,
)
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import is_remote, make_absolute

_RUN_TAG = "lorimer.run"
_DIGEST_TAG_PREFIX = "lorimer.digest."
# Every step has the first metric and every checkpoint the second, so they show what has been logged.
_STEP_METRIC = "train/reward"
_CHECKPOINT_METRIC = "held_out/pass_at_1"
_CHECKPOINT_REWARD = "held_out/reward"
_CHECKPOINT_PREFIXES = ("held_out/", "by_harness/", "by_task/")

_ITEMS_PER_REQUEST = 100
_MAX_SLICES = 200
_MAX_TAG_LENGTH = 5000


class RunLog:
    """A RunLog is one run's entry in MLflow. It remembers what is there, so that it sends only the rest."""

    def __init__(self, run: Run, uri: str, render_report: Callable[[Run], str]) -> None:
        self._run = run
        self._uri = uri
        self._render_report = render_report
        self._database = MlflowDatabase.from_uri(uri)
        self._is_first_update = True
        self._is_published = False
        # The digest of each unit of work as MLflow has it, by the unit's key.
        self._digests: dict[str, str] = {}
        # The logged values of some metrics, by name and by MLflow's step.
        self._logged: dict[str, dict[int, float]] = {}
        with explain_errors(self._uri):
            self._client = open_client(self._uri)
            self._open()

    def update(self) -> None:
        """Log all that the store has and MLflow lacks, in place of anything outdated."""
        run = self._run
        new_digests = self._find_new_digests()
        self._drop_outdated(new_digests)
        if self._is_first_update and self._is_published:
            with explain_errors(self._uri):
                self._artifacts.make_versions_loadable()
        self._is_first_update = False

        for round_number in self._training_rounds:
            self._log_steps(round_number)
        for index, checkpoint in enumerate(run.graph.checkpoints):
            if index not in self._logged[_CHECKPOINT_METRIC] and run.ledger.is_done(checkpoint.scored_by):
                self._log_checkpoint(index, checkpoint)

        with explain_errors(self._uri):
            for key, digest in new_digests.items():
                self._client.set_tag(self._id, _DIGEST_TAG_PREFIX + key, digest)
                self._digests[key] = digest

        needs_publishing = not self._is_published or run.store.exists(outputs.UNTRACKED)
        if needs_publishing and run.ledger.is_done(run.graph.publish):
            self._publish(run.graph.checkpoints[-1])
            self._is_published = True

    # Opening the MLflow run

    def _open(self) -> None:
        """Find or start the MLflow run, and read what it has."""
        self._id = self._find_or_start_run(self._find_or_create_experiment())
        self._artifacts = RunArtifacts(self._run, self._client, self._id)
        self._log_settings()

        mlflow_run = self._client.get_run(self._id)
        self._is_published = mlflow_run.info.status == "FINISHED"
        self._digests = {
            name.removeprefix(_DIGEST_TAG_PREFIX): value
            for name, value in mlflow_run.data.tags.items()
            if name.startswith(_DIGEST_TAG_PREFIX)
        }
        self._logged = {
            name: {point.step: point.value for point in self._client.get_metric_history(self._id, name)}
            for name in (*COMPARED_METRICS, _CHECKPOINT_METRIC, _CHECKPOINT_REWARD)
        }

    def _find_or_create_experiment(self) -> str:
        name = self._run.config.tracking.experiment
        # Without a server, MLflow would put artifacts under the working folder.
        artifacts = make_absolute(self._run.store.locate("mlflow-artifacts"))
        if not is_remote(artifacts):
            artifacts = Path(artifacts).as_uri()

        experiment = self._client.get_experiment_by_name(name)
        if not experiment:
            has_server = self._uri.startswith("http")
            return str(self._client.create_experiment(name, None if has_server else artifacts))

        is_own_database = not configured_tracking_uri(self._run.config)
        if self._database and is_own_database and experiment.artifact_location != artifacts:
            self._database.follow_move(experiment.artifact_location, artifacts)
        return str(experiment.experiment_id)

    def _find_or_start_run(self, experiment: str) -> str:
        run = self._run
        matches = self._client.search_runs(
            [experiment], f"tags.`{_RUN_TAG}` = '{run.file.id}'", ViewType.ACTIVE_ONLY
        )
        if matches:
            return str(matches[0].info.run_id)

        tags = {_RUN_TAG: run.file.id}
        if run.file.earlier:
            tags["lorimer.earlier_location"] = run.file.earlier.location
        if run.file.start:
            tags["lorimer.earlier_run"] = run.file.start.run_id
            tags["lorimer.earlier_checkpoint"] = run.file.start.description
        started = self._client.create_run(experiment, tags=tags, run_name=Path(run.location).name)
        return str(started.info.run_id)

    def _log_settings(self) -> None:
        """Log the fixed settings as parameters. The others are tags, because a parameter can never change."""
        config = self._run.config
        logged = self._client.get_run(self._id).data
        fixed = redact_settings(
            {"model": config.model, "tasks": config.tasks, **select_fixed_settings(config)}
        )
        params = [Param(key, str(value)) for key, value in fixed.items() if key not in logged.params]

        tags = []
        settings = redact_settings(flatten_settings(config.model_dump(exclude={"tracking"})))
        for key, value in settings.items():
            text = str(value)[:_MAX_TAG_LENGTH]
            if key not in fixed and logged.tags.get(key) != text:
                tags.append(RunTag(key, text))

        for start in range(0, len(params), _ITEMS_PER_REQUEST):
            self._client.log_batch(self._id, params=params[start : start + _ITEMS_PER_REQUEST])
        for start in range(0, len(tags), _ITEMS_PER_REQUEST):
            self._client.log_batch(self._id, tags=tags[start : start + _ITEMS_PER_REQUEST])

    # Dropping the metrics of work that was redone

    def _find_new_digests(self) -> dict[str, str]:
        """Return the digest of each finished unit that MLflow has not been compared with, by its key."""
        graph = self._run.graph
        units = [graph.unit("train", round_number) for round_number in self._training_rounds]
        units += [checkpoint.scored_by for checkpoint in graph.checkpoints]
        digests = {unit.key: self._run.ledger.digest(unit) for unit in units}
        return {key: digest for key, digest in digests.items() if digest and digest != self._digests.get(key)}

    def _drop_outdated(self, new_digests: Mapping[str, str]) -> None:
        versions: list[int] = []
        for round_number in self._training_rounds:
            versions += self._find_outdated_versions(round_number, new_digests)
        indexes = [
            index
            for index, checkpoint in enumerate(self._run.graph.checkpoints)
            if self._was_evaluated_again(index, checkpoint, new_digests)
        ]
        if not versions and not indexes:
            return

        with explain_errors(self._uri):
            if self._database:
                self._database.delete_metrics(self._id, ["train/"], versions)
                self._database.delete_metrics(self._id, _CHECKPOINT_PREFIXES, indexes)
            else:
                # A server cannot delete a metric, so a new MLflow run takes this one's place.
                self._client.set_terminated(self._id, "KILLED")
                self._client.set_tag(self._id, _RUN_TAG, f"{self._run.file.id} (superseded)")
            self._open()

    def _find_outdated_versions(self, round_number: int, new_digests: Mapping[str, str]) -> Iterator[int]:
        """Yield the logged steps of a round that are no longer as the store has them."""
        run = self._run
        key = run.graph.unit("train", round_number).key
        has_just_finished = key in new_digests
        may_have_restarted = self._is_first_update and key not in self._digests
        if not has_just_finished and not may_have_restarted:
            return

        for step, version in self._list_versions(round_number):
            if version not in self._logged[_STEP_METRIC]:
                continue
            was_cut_off = has_just_finished and step > run.last_step(round_number)
            if was_cut_off or self._has_step_changed(round_number, step, version):
                yield version

    def _has_step_changed(self, round_number: int, step: int, version: int) -> bool:
        run = self._run
        update = self._load_update(round_number, step)
        scores = load_if_exists(run.store, outputs.scores_key(run.batch_key(round_number, step)), BatchScores)
        # An empty update stands for metrics that the store has lost, so MLflow's are worth keeping.
        if not scores or not update or update == StepMetrics():
            return False

        logged = {name: points[version] for name, points in self._logged.items() if version in points}
        stored = build_step_metrics(scores, update)
        return metrics_differ(logged, stored, count_replays=self._database is not None)

    def _was_evaluated_again(
        self, index: int, checkpoint: Checkpoint, new_digests: Mapping[str, str]
    ) -> bool:
        unit = checkpoint.scored_by
        logged = self._logged[_CHECKPOINT_METRIC]
        if unit.key not in new_digests or index not in logged:
            return False
        if unit.key in self._digests:
            return True

        # MLflow has the metrics but no digest, so only their values can tell.
        scores = self._run.load_scores(unit / outputs.EPISODES)
        pass_rate = statistics.fmean(episode.passed for episode in scores.episodes)
        reward = statistics.fmean(episode.reward for episode in scores.episodes)
        logged_reward = self._logged[_CHECKPOINT_REWARD].get(index, reward)  # The first release logged none.
        has_same_pass_rate = math.isclose(pass_rate, logged[index], abs_tol=1e-6)
        return not (has_same_pass_rate and math.isclose(reward, logged_reward, rel_tol=1e-6))

    # Logging metrics

    @property
    def _training_rounds(self) -> range:
        return range(1, self._run.graph.rounds + 1) if self._run.file.goal == "train" else range(0)

    def _list_versions(self, round_number: int) -> list[tuple[int, int]]:
        """Return each step of a round, with the weight version that it produces."""
        steps = self._run.config.train.steps
        return [(step, (round_number - 1) * steps + step) for step in range(1, steps + 1)]

    def _load_update(self, round_number: int, step: int) -> StepMetrics | None:
        key = self._run.graph.unit("train", round_number) / outputs.update_name(step)
        return load_if_exists(self._run.store, key, StepMetrics)

    def _log_steps(self, round_number: int) -> None:
        for step, version in self._list_versions(round_number):
            if version in self._logged[_STEP_METRIC]:
                continue
            update = self._load_update(round_number, step)
            if update is None:
                break
            scores = self._run.load_scores(self._run.batch_key(round_number, step))
            self._log_metrics(build_step_metrics(scores, update), version)

    def _log_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        run = self._run
        scores = run.load_scores(checkpoint.scored_by / outputs.EPISODES)
        headline = headline_metrics(scores.episodes, run.seen_harnesses)
        headline |= reward_metrics(scores.episodes, run.seen_harnesses)
        metrics = {f"held_out/{to_metric_name(name)}": value for name, value in headline.items()}
        metrics |= {f"held_out/{name}": mean for name, mean in build_part_metrics(scores).items()}
        metrics["held_out/truncated_rate"] = scores.truncated_rate
        metrics |= self._compute_sliced_rewards(scores)

        if checkpoint != run.graph.checkpoints[-1]:  # the last one goes with its card, when it is published
            with explain_errors(self._uri):
                self._artifacts.upload_checkpoint(checkpoint)
        self._log_metrics(metrics, index)

    def _compute_sliced_rewards(self, scores: BatchScores) -> dict[str, float]:
        """Return the mean reward under each harness, and then that of each task or family of tasks."""
        families = {task.name: task.family or task.name for task in self._run.load_split().held_out}
        slices: dict[str, list[float]] = defaultdict(list)
        for episode in scores.episodes:
            slices[f"by_harness/{to_metric_name(episode.harness)}"].append(episode.reward)
        for episode in scores.episodes:
            slices[f"by_task/{to_metric_name(families[episode.task])}"].append(episode.reward)
        return {name: statistics.fmean(slices[name]) for name in list(slices)[:_MAX_SLICES]}

    def _log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        now_ms = int(time.time() * 1000)
        points = [Metric(name, value, now_ms, step) for name, value in metrics.items()]
        with explain_errors(self._uri):
            self._client.log_batch(self._id, points)
        for name in metrics.keys() & self._logged.keys():
            self._logged[name][step] = metrics[name]

    # Publishing the finished run

    def _publish(self, checkpoint: Checkpoint) -> None:
        with explain_errors(self._uri):
            self._artifacts.upload_documents(self._render_report(self._run))
            if checkpoint.made_by:
                self._artifacts.register(checkpoint, checkpoint.made_by)
            self._client.set_terminated(self._id)

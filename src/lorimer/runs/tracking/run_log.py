"""A run's parameters, metrics and checkpoints in MLflow.

The store is the record and MLflow a view of it, so logging may be repeated: a resumed run finds its
MLflow run by tag and leaves out the points that are there already. The points of a step that was
taken again are replaced.
"""

import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lorimer.config.loading import flatten_settings
from lorimer.core.records import StepMetrics
from lorimer.core.redaction import redact, redact_settings
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.summary import headline_metrics
from lorimer.runs import outputs
from lorimer.runs.fixed_settings import fixed_settings
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.tracking.client import (
    LOCATION_TAG,
    Metric,
    MlflowException,
    Param,
    RunTag,
    ViewType,
    client_for,
    explained,
)
from lorimer.runs.tracking.database import Database
from lorimer.runs.tracking.step_metrics import COMPARED, differ, step_metrics
from lorimer.store.documents import load_if_exists
from lorimer.store.ledger import WorkUnit
from lorimer.store.locations import is_remote, make_absolute

_RUN_TAG = "lorimer.run"
# One metric of each step, and one of each checkpoint, which show what has been logged.
_TRAINED = "train/reward"
_SCORED = "held_out/pass_at_1"
_DIGEST_TAG = "lorimer.digest."
_ALIAS = "candidate"
_PARAMS_PER_REQUEST = 100
_MOST_SLICES = 200
_LONGEST_NAME, _LONGEST_TAG = 200, 5000


class Tracker:
    def __init__(self, run: Run, uri: str, render_report: Callable[[Run], str]) -> None:
        self._render_report = render_report
        self._run = run
        self._uri = uri
        self._database = Database.at(uri)
        self._is_first_look = True
        self._is_published = False
        self._digests: dict[str, str] = {}
        self._logged: dict[str, dict[int, float]] = {}
        with explained(self._uri):
            self._client = client_for(self._uri)
            self._open()

    def catch_up(self) -> None:
        run = self._run
        digests = self._unchecked_digests()
        self._drop_outdated(digests)
        self._is_first_look = False
        for number in self._rounds():
            for at, version in enumerate(self._versions(number), 1):
                if version in self._logged[_TRAINED]:
                    continue
                update = self._update(number, at)
                if update is None:
                    break
                self._log(step_metrics(run.load_scores(run.batch_key(number, at)), update), version)
        for at, checkpoint in enumerate(run.graph.checkpoints):
            if at not in self._logged[_SCORED] and run.ledger.is_done(checkpoint.scored_by):
                self._log_checkpoint(checkpoint, run.load_scores(checkpoint.scored_by / outputs.EPISODES))
        with explained(self._uri):
            for key, digest in digests.items():
                self._client.set_tag(self._id, _DIGEST_TAG + key, digest)
                self._digests[key] = digest
        is_unpublished = not self._is_published or run.store.exists(outputs.UNTRACKED)
        if is_unpublished and run.ledger.is_done(run.graph.publish):
            self._publish(run.graph.checkpoints[-1])
            self._is_published = True

    def _open(self) -> None:
        """Find or start the MLflow run, and read what it has."""
        self._id = self._find_or_start(self._experiment())
        self._log_settings()
        found = self._client.get_run(self._id)
        self._is_published = found.info.status == "FINISHED"
        self._digests = {
            name.removeprefix(_DIGEST_TAG): value
            for name, value in found.data.tags.items()
            if name.startswith(_DIGEST_TAG)
        }
        self._logged = {
            name: {one.step: one.value for one in self._client.get_metric_history(self._id, name)}
            for name in (*COMPARED, _SCORED)
        }

    def _rounds(self) -> range:
        return range(1, self._run.graph.rounds + 1) if self._run.file.goal == "train" else range(0)

    def _versions(self, number: int) -> range:
        """Return MLflow's step for each of a round's training steps."""
        steps = self._run.config.train.steps
        return range((number - 1) * steps + 1, number * steps + 1)

    def _update(self, number: int, at: int) -> StepMetrics | None:
        return load_if_exists(
            self._run.store, self._run.graph.step("train", number) / outputs.update_name(at), StepMetrics
        )

    def _unchecked_digests(self) -> dict[str, str]:
        """Return the digest of each finished step that MLflow has not been compared with, by its key."""
        graph = self._run.graph
        steps = [graph.step("train", number) for number in self._rounds()]
        steps += [checkpoint.scored_by for checkpoint in graph.checkpoints]
        digests = {step.key: self._run.ledger.digest(step) for step in steps}
        return {key: digest for key, digest in digests.items() if digest and digest != self._digests.get(key)}

    def _drop_outdated(self, digests: Mapping[str, str]) -> None:
        """Forget the metrics of all that has been taken again since it was logged."""
        versions = [version for number in self._rounds() for version in self._retaken(number, digests)]
        checkpoints = [
            at for at, one in enumerate(self._run.graph.checkpoints) if self._is_rescored(at, one, digests)
        ]
        if not versions and not checkpoints:
            return
        with explained(self._uri):
            if self._database:
                self._database.delete_metrics(self._id, ["train/"], versions)
                self._database.delete_metrics(self._id, ["held_out/", "by_harness/", "by_task/"], checkpoints)
            else:
                # A server cannot delete a metric, so a new MLflow run takes this one's place.
                self._client.set_terminated(self._id, "KILLED")
                self._client.set_tag(self._id, _RUN_TAG, f"{self._run.file.id} (superseded)")
            self._open()

    def _retaken(self, number: int, digests: Mapping[str, str]) -> Iterator[int]:
        """Yield the logged steps of a round that are no longer as the store has them."""
        run = self._run
        key = run.graph.step("train", number).key
        has_just_finished = key in digests
        if not has_just_finished and not (self._is_first_look and key not in self._digests):
            return
        for at, version in enumerate(self._versions(number), 1):
            if version not in self._logged[_TRAINED]:
                continue
            update = self._update(number, at)
            batch = load_if_exists(run.store, outputs.scores_key(run.batch_key(number, at)), BatchScores)
            if has_just_finished and at > run.last_step(number):
                yield version
            elif (
                batch and update and update != StepMetrics()
            ):  # an empty one stands for figures that were lost
                logged = {name: own[version] for name, own in self._logged.items() if version in own}
                if differ(logged, step_metrics(batch, update), count_replays=self._database is not None):
                    yield version

    def _is_rescored(self, at: int, checkpoint: Checkpoint, digests: Mapping[str, str]) -> bool:
        step = checkpoint.scored_by
        if step.key not in digests or at not in self._logged[_SCORED]:
            return False
        if step.key in self._digests:
            return True
        scores = headline_metrics(
            self._run.load_scores(step / outputs.EPISODES).episodes, self._run.seen_harnesses
        )
        return not math.isclose(scores["pass@1"], self._logged[_SCORED][at], abs_tol=1e-6)

    def _log_checkpoint(self, checkpoint: Checkpoint, scores: BatchScores) -> None:
        """Its metrics' step is its place among the checkpoints, from 0 for the base model."""
        run = self._run
        metrics = headline_metrics(scores.episodes, run.seen_harnesses)
        metrics = {f"held_out/{_metric_name(name)}": value for name, value in metrics.items()}
        metrics["held_out/truncated_rate"] = scores.truncated_rate
        families = {task.name: task.family or task.name for task in run.split().held_out}
        slices: dict[str, list[bool]] = {}
        for kind in ("harness", "task"):
            for episode in scores.episodes:
                name = episode.harness if kind == "harness" else families[episode.task]
                slices.setdefault(f"by_{kind}/{_metric_name(name)}", []).append(episode.passed)
        metrics |= {name: statistics.fmean(passes) for name, passes in list(slices.items())[:_MOST_SLICES]}
        with explained(self._uri):
            if checkpoint != run.graph.checkpoints[-1]:  # that one goes with its card, as it is published
                self._upload(checkpoint)
        self._log(metrics, run.graph.checkpoints.index(checkpoint))

    def _publish(self, checkpoint: Checkpoint) -> None:
        run = self._run
        tasks = {"train": run.pool(run.graph.rounds), "held_out": run.split().held_out}
        with explained(self._uri):
            # The stored report, summary and run.json of the first release may hold a key.
            self._client.log_text(self._id, self._render_report(run), outputs.REPORT)
            self._client.log_text(self._id, redact(run.store.read(outputs.SUMMARY).decode()), outputs.SUMMARY)
            self._client.log_dict(
                self._id, _without_secrets(run.file.model_dump(mode="json")), outputs.RUN_FILE
            )
            listing = {side: [task.model_dump() for task in own] for side, own in tasks.items()}
            self._client.log_dict(self._id, listing, "tasks.json")
            if checkpoint.made_by:
                self._register(checkpoint, checkpoint.made_by)
            self._client.set_terminated(self._id)

    def _register(self, checkpoint: Checkpoint, made_by: WorkUnit) -> None:
        run, client, name = self._run, self._client, self._run.config.model_name
        source = run.store.locate(made_by / outputs.MODEL)
        if not is_remote(source):
            self._upload(checkpoint)
            source = f"{client.get_run(self._id).info.artifact_uri}/checkpoints/{checkpoint.name}"
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        scores = headline_metrics(run.scores()[checkpoint.name].episodes, run.seen_harnesses)
        tags = {
            LOCATION_TAG: run.location,
            "lorimer.base_model": redact(run.base_model),
            "lorimer.tasks": redact(run.config.tasks),
            "lorimer.tasks_fingerprint": run.file.tasks_fingerprint,
            **({"lorimer.tasks_revision": commit} if (commit := run.file.tasks_revision) else {}),
            **{f"held_out.{_metric_name(key)}": f"{value:.4f}" for key, value in scores.items()},
        }
        versions = client.search_model_versions(f"run_id = '{self._id}'")
        version = next((one for one in versions if (one.name, one.source) == (name, source)), None)
        version = version or client.create_model_version(name, source, self._id, tags)
        client.set_registered_model_alias(name, _ALIAS, version.version)

    def _upload(self, checkpoint: Checkpoint) -> None:
        """What is in S3 stays there alone, and the registry points at it."""
        if (
            checkpoint.made_by
            and not is_remote(self._run.location)
            and self._run.store.exists(checkpoint.made_by / outputs.MODEL)
        ):
            folder = self._run.store.folder(checkpoint.made_by / outputs.MODEL)
            self._client.log_artifacts(self._id, str(folder), f"checkpoints/{checkpoint.name}")

    def _experiment(self) -> str:
        tracking = self._run.config.tracking
        # Without a server, MLflow would put artifacts under the working folder.
        beside_run = make_absolute(self._run.store.locate("mlflow-artifacts"))
        beside_run = beside_run if is_remote(beside_run) else Path(beside_run).as_uri()
        if found := self._client.get_experiment_by_name(tracking.experiment):
            is_own_database = not configured_tracking_uri(self._run.config)
            if self._database and is_own_database and found.artifact_location != beside_run:
                self._database.follow_move(found.artifact_location, beside_run)
            return str(found.experiment_id)
        is_served = self._uri.startswith("http")
        return str(self._client.create_experiment(tracking.experiment, None if is_served else beside_run))

    def _find_or_start(self, experiment: str) -> str:
        query = f"tags.`{_RUN_TAG}` = '{self._run.file.id}'"
        if found := self._client.search_runs([experiment], query, ViewType.ACTIVE_ONLY):
            return str(found[0].info.run_id)
        place = make_absolute(self._run.store.locate())
        started = self._client.create_run(
            experiment, tags={_RUN_TAG: self._run.file.id}, run_name=Path(place).name
        )
        return str(started.info.run_id)

    def _log_settings(self) -> None:
        """MLflow never lets a parameter change, so the settings that may change are tags."""
        config = self._run.config
        known = self._client.get_run(self._id).data
        fixed = redact_settings({"model": config.model, "tasks": config.tasks, **fixed_settings(config)})
        others = {
            key: str(value)[:_LONGEST_TAG]
            for key, value in redact_settings(
                flatten_settings(config.model_dump(exclude={"tracking"}))
            ).items()
        }
        params = [Param(key, str(value)) for key, value in fixed.items() if key not in known.params]
        tags = [
            RunTag(key, text)
            for key, text in others.items()
            if key not in fixed and known.tags.get(key) != text
        ]
        for kind, items in (("params", params), ("tags", tags)):
            for start in range(0, len(items), _PARAMS_PER_REQUEST):
                self._client.log_batch(self._id, **{kind: items[start : start + _PARAMS_PER_REQUEST]})  # type: ignore[arg-type]

    def _log(self, metrics: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        points = [Metric(key, value, now, step) for key, value in metrics.items()]
        with explained(self._uri):
            self._client.log_batch(self._id, points)
        for name in metrics.keys() & self._logged.keys():
            self._logged[name][step] = metrics[name]


def _without_secrets(table: Mapping[str, Any]) -> dict[str, Any]:
    inner = {key: _without_secrets(value) for key, value in table.items() if isinstance(value, dict)}
    return redact_settings({key: value for key, value in table.items() if key not in inner}) | inner


def _metric_name(name: str) -> str:
    """MLflow takes few signs in a name, and reads it as a path."""
    return re.sub(r"[^\w -]", "_", name.replace("@", "_at_"))[:_LONGEST_NAME]

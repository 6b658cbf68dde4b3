"""Playing the same tasks under the same harnesses with any model, for `lorimer eval` and `compare`."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from lorimer.cli.model_settings import settings_for
from lorimer.cli.references import tasks_at
from lorimer.cli.tasks import gate
from lorimer.config.loading import flatten_settings
from lorimer.core.errors import HarnessPromptTooLongError, InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.core.records import Batch, SkippedTask
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.harness.harness_set import describe_builds
from lorimer.harness.names import find_compact_profile, load_recipes, normalize_harness_name
from lorimer.harness.settings import Subset
from lorimer.harness.whitebox.selection import HarnessSelector
from lorimer.harness.whitebox.space import parse_levels
from lorimer.harness.whitebox.space_file import read_space
from lorimer.pipeline.publishing.model_card import ModelCard
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.rollout.black_box import BlackBox, install_black_boxes
from lorimer.rollout.collect import Journal
from lorimer.rollout.episode import Assignment
from lorimer.sandbox.protocol import Sandboxes
from lorimer.tasks.builtin.generator import make_pool_entry
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import ExternalSampler, Rollouts
    from lorimer.rollout.samplers import Sampler

_SETTINGS = ("seed", "episode", "sandbox")


class Exam:
    """Limits and levels come from `card`, else from `defaults`. A mistake is refused before a model loads."""

    def __init__(
        self,
        command: str,
        arguments: Namespace,
        card: ModelCard | None,
        defaults: dict[str, Any],
        progress: Progress | None = None,
        sandboxes: Callable[[], Sandboxes] | None = None,
    ) -> None:
        self.space = card.space if card and not arguments.space else read_space(arguments.space)
        self._card = card
        self._baselines = BaselineCache()
        self._harnesses = self._expanded(arguments.harness)
        self.seen = list(map(normalize_harness_name, self._expanded(getattr(arguments, "seen", []))))
        load_recipes(self._harnesses)
        trained_with = card.model_dump(include={"episode", "sandbox"}) if card else defaults
        self.config = settings_for(command, arguments, _SETTINGS, trained_with)
        self._source, self._attempts = arguments.tasks, arguments.attempts
        self._folders = tasks_at(arguments.tasks)
        self.progress, self._sandboxes = progress or LiveProgress(), sandboxes
        if card:
            self.progress.say("using the episode limits that the model was trained with; --set changes them")
        if notice := self.space.describe_inactive_levels(self._harnesses, self.config.episode.max_turns):
            self.progress.warn(notice)
        self.skipped: list[SkippedTask] = []
        self._usable: dict[str, Task] = {}

    def _expanded(self, typed: Sequence[str]) -> list[str]:
        """`train`, `held-out` and `all` stand for sets of white-box harnesses."""
        words = [word for text in typed for word in ([text] if ".toml" in text.lower() else text.split(","))]
        names = [name for word in words if word.strip() for name in self._named_set(word) or [word]]
        for name in names:
            self.space.check(normalize_harness_name(name))
        if typed and not names:
            raise InputError("name at least one harness")
        return list(dict.fromkeys(names))

    def _named_set(self, word: str) -> list[str] | None:
        name = word.strip().lower().replace("-", "_")
        if name not in ("train", "held_out", "all"):
            return None
        if self._card and name != "all":
            if own := [one for one in getattr(self._card, name) if parse_levels(one)]:
                return own
            raise InputError(f"--harness {word}: the model's run has no white-box harness in that set")
        subset: Subset = "all" if name == "all" else "balanced"
        train, held_out = HarnessSelector(self.space.factors).select(subset=subset)
        return held_out if name == "held_out" else train

    def check_tasks(self) -> None:
        own = self._sandboxes() if self._sandboxes else None
        results = gate(
            self._folders,
            self.config.sandbox,
            self.progress,
            are_exams=True,
            own=own,
            baselines=self._baselines,
        )
        for result in results:
            if result.ok:
                self._usable[result.task] = load_task(self._folders[result.task])
            else:
                self._skip(result.task, result.problems)
        self._check_any(self._usable)

    def conditions(self) -> dict[str, object]:
        """Return what an episode depends on besides the model, by the name that its user knows."""
        only_speed = {"episode": {"concurrency", "cache_tokens"}, "sandbox": {"containers", "mirrors"}}
        settings = self.config.model_dump(mode="json", include=set(_SETTINGS), exclude=only_speed)
        recipes = load_recipes(self._harnesses)
        return flatten_settings(settings) | {
            "tasks": {name: hash_task(folder) for name, folder in self._folders.items()},
            "harnesses": sorted(map(normalize_harness_name, self._harnesses)),
            "recipes": {name: recipe.portable().model_dump(mode="json") for name, recipe in recipes.items()},
            "levels": self.space.model_dump(mode="json"),
            "attempts": self._attempts,
        }

    def sit(
        self,
        model: "Sampler | ExternalSampler",
        checkpoint: str,
        seen: Sequence[str],
        journal: Journal | None = None,
    ) -> tuple[ScoredCheckpoint, Batch]:
        from lorimer.rollout.rollouts import Rollouts

        config = self.config
        rollouts = Rollouts(
            model,
            config.episode,
            config.sandbox,
            create_sandboxes=self._sandboxes,
            space=self.space,
            baselines=self._baselines,
        )
        tasks = dict(self._usable)
        for name, task in self._usable.items():
            if why := rollouts.find_length_problem(task):
                self._skip(name, [why])
                del tasks[name]
        self._check_any(tasks)
        harnesses, rollouts = self._tried(rollouts, next(iter(tasks.values())))
        for caveat in rollouts.caveats(tasks.values()):
            self.progress.warn(caveat)
        groups = [
            [
                Assignment(
                    name, task, harness, derive_seed(harness), derive_seed(config.seed, harness, name, at)
                )
                for at in range(self._attempts)
            ]
            for harness, (name, task) in product(harnesses, tasks.items())
        ]
        total = len(groups) * self._attempts
        missing = journal.count_missing(groups) if journal else total
        self.progress.expect({"evaluation": missing})
        with self.progress.phase("evaluating", "evaluation", missing) as advance:
            batch = rollouts.run(groups, advance, journal=journal)
        if batch.dropped:
            self.progress.warn(batch.loss_notice)
        entries = [make_pool_entry(name, task.folder) for name, task in tasks.items()]
        sheet = BatchScores.from_batch(batch)
        if mute := sum(not episode.turns for episode in sheet.episodes):
            self.progress.warn(f"{mute} of {total} episodes scored 0 with no room for a first reply")
        about: dict[str, Any] = {"seen": list(seen), "space": self.space, "episode": config.episode}
        about["builds"] = describe_builds(
            harnesses, {name: box.recipe for name, box in rollouts.black_boxes.items()}
        )
        return ScoredCheckpoint(checkpoint=checkpoint, sheet=sheet, tasks=entries, **about), batch

    def _skip(self, name: str, problems: list[str]) -> None:
        self.skipped.append(SkippedTask(name=name, problems=problems))
        self.progress.warn(f"skipped {name}: {'; '.join(problems)}")

    def _check_any(self, tasks: dict[str, Task]) -> None:
        if not tasks:
            raise InputError(f"{self._source} holds no usable task")

    def _tried(self, rollouts: "Rollouts", task: Task) -> tuple[list[str], "Rollouts"]:
        """Tries each harness once. A stock profile that was not asked for by name gives way if too long."""
        names: list[str] = []
        boxes: dict[str, BlackBox] = {}
        pending = list(self._harnesses)
        while pending:
            text = pending.pop(0)
            box = install_black_boxes(load_recipes([text]), self.progress.say)
            try:
                replace(rollouts, black_boxes=box).check_harnesses(task)
            except HarnessPromptTooLongError:
                if not (compact := find_compact_profile(text)):
                    raise
                self.progress.warn(
                    f"the stock prompt of {normalize_harness_name(text)} does not fit in "
                    f"{rollouts.context_tokens} tokens "
                    f"(episode.context_tokens, or the model's limit), so {compact} is scored instead"
                )
                pending.insert(0, compact)
            else:
                names.append(normalize_harness_name(text))
                boxes |= box
        return list(dict.fromkeys(names)), replace(rollouts, black_boxes=boxes)

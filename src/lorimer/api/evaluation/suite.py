"""This module prepares the tasks, harnesses and limits that one or more models are then scored on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from lorimer.api.argument_names import PYTHON_NAMES, ArgumentNames
from lorimer.api.evaluation.models import EvaluatedModel, TokenModel
from lorimer.api.evaluation.reward_inputs import RewardInputs, TaskFacts
from lorimer.api.references import find_reward_of_tasks, find_shared_files_of_model, resolve_tasks
from lorimer.api.settings import build_settings, sets_context
from lorimer.api.stored_reward import refuse_untrusted_reward
from lorimer.api.tasks.gate import run_gate, run_row_gate
from lorimer.config.loading import flatten_settings
from lorimer.core.errors import HarnessPromptTooLongError, InputError
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import SkippedTask
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.harness.harness_set import describe_builds
from lorimer.harness.names import find_compact_profile, load_recipes, normalize_harness_name
from lorimer.harness.settings import Subset
from lorimer.harness.whitebox.selection import HarnessSelector
from lorimer.harness.whitebox.space import parse_levels
from lorimer.harness.whitebox.space_file import read_space
from lorimer.model.loading.requirements import fit_context
from lorimer.pipeline.evaluator import run_evaluation
from lorimer.pipeline.task_pool.opening import explain_missing_reward
from lorimer.pipeline.task_pool.selection import warn_of_skipped_tasks
from lorimer.reward.checks import check_tasks_can_be_scored, load_function
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.identity import describe_reward
from lorimer.reward.judge.checks import check_judge
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.scoring import open_scoring
from lorimer.rollout.black_box import BlackBox, install_black_boxes
from lorimer.rollout.episode import Assignment
from lorimer.rollout.journal import Journal
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.batches.index import BatchIndex
from lorimer.tasks.builtin.generator import make_pool_entry
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.rows.row_set import make_row_entry
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts

_SECTIONS = ("seed", "rows", "reward", "episode", "sandbox")
# These settings change only how fast episodes run, so an evaluation may resume with other values of them.
_SPEED_SETTINGS = {"episode": {"concurrency", "cache_tokens"}, "sandbox": {"containers", "mirrors"}}
_HARNESS_SETS = ("train", "held_out", "all")


@dataclass(frozen=True)
class EvaluationRequest:
    """An evaluation request says what to score a model on, as the user wrote it."""

    tasks: str
    harnesses: Sequence[str]
    """Names, recipe files, or the white-box sets `train`, `held-out` and `all`."""
    progress: Progress
    attempts: int = 1
    seen: Sequence[str] = ()
    """Harnesses to count as trained under, besides those that the model's card names."""
    space: str | None = None
    overrides: Sequence[str] = ()
    trusts_reward: bool = False
    """Whether the function and the judge of a run that `tasks` names may be used."""
    sandboxes: Callable[[], Sandboxes] | None = None
    names: ArgumentNames = PYTHON_NAMES


class EvaluationSuite:
    """An evaluation suite runs every task under every harness, with the same seeds for every model.

    Creating one validates the request without loading a model or starting a sandbox. Call `check_tasks`
    once, and then `score` for each model.
    """

    def __init__(
        self, request: EvaluationRequest, first_model: EvaluatedModel, judge_meter: JudgeMeter | None = None
    ) -> None:
        """Take the default limits, the levels and the sets of harnesses from `first_model`."""
        self._request = request
        self._progress = request.progress
        self._card = first_model.card
        self._space = self._card.space if self._card and not request.space else read_space(request.space)

        self._harnesses = self._expand_harnesses(request.harnesses)
        self._also_seen = [normalize_harness_name(name) for name in self._expand_harnesses(request.seen)]
        load_recipes(self._harnesses)  # This refuses a broken recipe.

        defaults = first_model.choose_default_settings(request.overrides)
        run_reward = find_reward_of_tasks(request.tasks)
        if run_reward and run_reward.sources:
            defaults["reward"] = run_reward.model_dump()
            self._progress.say(
                f"using the reward of {request.tasks}; use {request.names.settings} to change it"
            )
        self.config = build_settings(request.overrides, request.names, _SECTIONS, defaults, first_model.name)
        if not request.trusts_reward:
            refuse_untrusted_reward(self.config.reward, request.overrides, request.names)
        self.reward_code = load_function(self.config.reward, self._progress.warn)
        fingerprint = self.reward_code.fingerprint if self.reward_code else None
        self._reward_description = describe_reward(self.config.reward, fingerprint)
        self._judge_meter = judge_meter or JudgeMeter()
        resolved = resolve_tasks(request.tasks, self.config)
        self._folders = resolved.folders
        self._rows = resolved.rows
        problem = explain_missing_reward(self._folders.values(), self.config.reward)
        if problem:
            raise InputError(f"{request.tasks}: {problem}, with {request.names.settings}")

        if self._card and self._rows and not resolved.is_from_run:
            self._warn_if_shared_files_are_missing(first_model.name)

        self.skipped = list(resolved.refused)
        warn_of_skipped_tasks(self.skipped, self._progress)
        self._tasks: dict[str, Task] = {}
        self._baselines = BaselineCache()

        if self._card:
            self._progress.say(
                "using the episode limits that the model was trained with; "
                f"use {request.names.settings} to change them"
            )
        notice = self._space.describe_inactive_levels(self._harnesses, self.config.episode.max_turns)
        if notice:
            self._progress.warn(notice)

    def check_context(self, model: EvaluatedModel) -> None:
        """Refuse a context that the user has set and the model cannot take, and announce any adjustment."""
        if isinstance(model, TokenModel):
            is_chosen = sets_context(self._request.overrides, self._request.names)
            context_tokens = self.config.episode.context_tokens
            fit_context(model.fetch().folder, context_tokens, is_chosen, self._progress.say)

    def check_tasks(self) -> None:
        """Try the judge, if there is one. Then put the tasks through the gate, and skip those that fail."""
        if self.config.reward.judge.url:
            check_judge(self.config.reward.judge, self._judge_meter)

        create_sandboxes = self._request.sandboxes
        sandboxes = create_sandboxes() if create_sandboxes else None
        if self._rows:
            run_row_gate(self._rows, self.config.sandbox, sandboxes)
            self._tasks = self._rows
            check_tasks_can_be_scored(self.config.reward, self._tasks)
            return

        results = run_gate(
            self._folders,
            self.config.sandbox,
            self._progress,
            is_eval_only=lambda name, task: True,
            sandboxes=sandboxes,
            baselines=self._baselines,
            has_reward=bool(self.config.reward.sources),
        )
        for result in results:
            if result.ok:
                self._tasks[result.task] = load_task(self._folders[result.task])
            else:
                self._skip(result.task, result.problems)
        self._require_tasks(self._tasks)
        check_tasks_can_be_scored(self.config.reward, self._tasks)

    def list_conditions(self) -> dict[str, object]:
        """Return all that an episode depends on besides the model, each under a name that its user knows."""
        sections = set(_SECTIONS) - {"reward"}
        settings = self.config.model_dump(mode="json", include=sections, exclude=_SPEED_SETTINGS)
        recipes = load_recipes(self._harnesses)
        row_digests = {name: task.row_digest for name, task in self._rows.items()}
        return flatten_settings(settings) | {
            "tasks": row_digests or {name: hash_task(folder) for name, folder in self._folders.items()},
            "harnesses": sorted(normalize_harness_name(harness) for harness in self._harnesses),
            "recipes": {
                name: recipe.portable().model_dump(mode="json", exclude={"hold_seconds", "text_replies"})
                for name, recipe in recipes.items()
            },
            "reward": self._reward_description,
            "levels": self._space.model_dump(mode="json"),
            "attempts": self._request.attempts,
        }

    def collect_reward_inputs(self) -> RewardInputs:
        """Return what it takes to score the episodes again, apart from the reward function's files."""
        tasks = {name: TaskFacts.from_task(task) for name, task in self._tasks.items()}
        return RewardInputs(reward=self.config.reward, tasks=tasks)

    def score(self, model: EvaluatedModel, journal: Journal) -> tuple[ScoredCheckpoint, BatchIndex]:
        """Load a model and run every episode with it. Return its scores, and the episodes' index."""
        from lorimer.rollout.rollouts import Rollouts

        rollouts = Rollouts(
            model.load(self.config.episode),
            self.config.episode,
            self.config.sandbox,
            create_sandboxes=self._request.sandboxes,
            space=self._space,
            baselines=self._baselines,
            has_white_boxes=any(map(parse_levels, self._harnesses)),
            open_scoring=partial(
                open_scoring, self.config.reward, self._judge_meter, self.reward_code, journal.is_resumed
            ),
        )
        tasks = self._select_tasks_that_fit(rollouts)
        harnesses, black_boxes = self._install_harnesses(rollouts, trial_task=next(iter(tasks.values())))
        rollouts = replace(rollouts, black_boxes=black_boxes)
        for caveat in rollouts.caveats(tasks.values()):
            self._progress.warn(caveat)

        groups = self._plan_groups(tasks, harnesses)
        self._progress.expect({"evaluation": journal.count_missing(groups)})
        episodes = run_evaluation(rollouts, groups, self._progress, journal)
        if self._judge_meter.usage.calls:
            self._progress.say(f"the judge took {self._judge_meter.usage.summary()}")

        card = model.card
        scored = ScoredCheckpoint(
            checkpoint=card.checkpoint if card else "base",
            scores=episodes.scores,
            tasks=[
                make_row_entry(name, task) if task.is_row else make_pool_entry(name, task.folder)
                for name, task in tasks.items()
            ],
            seen=[*(card.seen_harnesses if card else ()), *self._also_seen],
            space=self._space,
            episode=self.config.episode,
            builds=describe_builds(harnesses, {name: box.recipe for name, box in black_boxes.items()}),
            reward=self._reward_description,
        )
        return scored, episodes.batch

    def _warn_if_shared_files_are_missing(self, model_name: str) -> None:
        """A run may come from anyone, so the path that it names is shown, and never read."""
        trained_with = find_shared_files_of_model(model_name)
        if trained_with and not self.config.rows.shared_files:
            self._progress.warn(
                f"{model_name} was trained with the files of {trained_with}, but these episodes start "
                f"without any; use {self._request.names.settings} to set rows.shared_files"
            )

    def _plan_groups(self, tasks: Mapping[str, Task], harnesses: Sequence[str]) -> list[list[Assignment]]:
        """Plan one group of attempts for each harness and task."""
        groups = []
        for harness, (name, task) in product(harnesses, tasks.items()):
            variant = derive_seed(harness)
            attempts = range(self._request.attempts)
            seeds = [derive_seed(self.config.seed, harness, name, attempt) for attempt in attempts]
            groups.append([Assignment(name, task, harness, variant, seed) for seed in seeds])
        return groups

    def _select_tasks_that_fit(self, rollouts: "Rollouts") -> dict[str, Task]:
        """Return the tasks whose prompt fits in this model's context, and skip the others."""
        tasks = {}
        for name, task in self._tasks.items():
            problem = rollouts.find_length_problem(task)
            if problem:
                self._skip(name, [task.locate(problem)])
            else:
                tasks[name] = task
        self._require_tasks(tasks)
        return tasks

    def _install_harnesses(
        self, rollouts: "Rollouts", trial_task: Task
    ) -> tuple[list[str], dict[str, BlackBox]]:
        """Install and try each black box. Return the names of all the harnesses, and the black boxes.

        If a stock profile's prompt is too long, its compact profile replaces it, unless the user asked
        for the stock profile by name.
        """
        names = []
        black_boxes: dict[str, BlackBox] = {}
        pending = list(self._harnesses)
        while pending:
            harness = pending.pop(0)
            installed = install_black_boxes(load_recipes([harness]), self._progress.say)
            try:
                replace(rollouts, black_boxes=installed).check_harnesses(trial_task)
            except HarnessPromptTooLongError:
                compact = find_compact_profile(harness)
                if not compact:
                    raise
                self._progress.warn(
                    f"the stock prompt of {normalize_harness_name(harness)} does not fit in "
                    f"{rollouts.context_tokens} tokens (episode.context_tokens, or the model's limit), "
                    f"so {compact} is scored instead"
                )
                pending.insert(0, compact)
            else:
                names.append(normalize_harness_name(harness))
                black_boxes |= installed
        return list(dict.fromkeys(names)), black_boxes

    def _expand_harnesses(self, entries: Sequence[str]) -> list[str]:
        """Split comma-separated names, replace each named set by its members, and check every name."""
        harnesses = []
        for entry in entries:
            is_file = ".toml" in entry.lower() or ".py" in entry.lower()  # A path may hold a comma.
            words = [entry] if is_file else entry.split(",")
            for word in words:
                if word.strip():
                    harnesses += self._find_harness_set(word) or [word]

        for harness in harnesses:
            self._space.check(normalize_harness_name(harness))
        if entries and not harnesses:
            raise InputError("name at least one harness")
        return list(dict.fromkeys(harnesses))

    def _find_harness_set(self, word: str) -> list[str] | None:
        """Return the white-box harnesses of the set that a word names, or None if it names no set."""
        set_name = word.strip().lower().replace("-", "_")
        if set_name not in _HARNESS_SETS:
            return None

        if self._card and set_name != "all":
            members = self._card.train if set_name == "train" else self._card.held_out
            white_boxes = [harness for harness in members if parse_levels(harness)]
            if not white_boxes:
                argument = self._request.names.harnesses
                raise InputError(f"{argument} {word}: the model's run has no white-box harness in that set")
            return white_boxes

        subset: Subset = "all" if set_name == "all" else "balanced"
        train, held_out = HarnessSelector(self._space.factors).select(subset=subset)
        return held_out if set_name == "held_out" else train

    def _skip(self, name: str, problems: list[str]) -> None:
        self.skipped.append(SkippedTask(name=name, problems=problems))
        self._progress.warn(f"skipped {name}: {'; '.join(problems)}")

    def _require_tasks(self, tasks: Mapping[str, Task]) -> None:
        if not tasks:
            raise InputError(f"{self._request.tasks} holds no usable task")

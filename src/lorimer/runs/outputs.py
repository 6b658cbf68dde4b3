"""The documents that stages write for each other, and their names."""

import re
from typing import Any

from pydantic import Field, field_validator

from lorimer.config.whole import Config
from lorimer.core.records import (
    Batch,
    Document,
    ModelUsage,
    PassRate,
    PoolTask,
    Record,
    SkippedTask,
    SplitName,
)
from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import Solution
from lorimer.evaluation.summary import HarnessScore
from lorimer.harness.harness_set import HarnessSet
from lorimer.runs.names import Goal

RUN_FILE = "run.json"
EVALUATION = "evaluation.json"
SUMMARY = "summary.json"
REPORT = "report.html"
MODEL = "model"
ADAPTER = "adapter"
NEW_TASKS = "new-tasks"
KEPT = "kept"
CARD = "lorimer.json"
CARD_PAGE = "README.md"

SPLIT = "split.json"
PASS_RATES = "pass-rates.json"
PLAN = "plan.json"
POOL = "pool.json"
EPISODES = "episodes.json"
DEMONSTRATIONS = "demonstrations.json"
SCORES = "scores.json"
DIFFS = "diffs.json"
JUDGEMENT = "judgement.json"
CUTOFF = "cutoff.json"
# Each is a Notice.
SKIPPED, FAILURE, PRUNED, PINNED = "skipped.json", "failure.json", "pruned.json", "pinned.json"
UNTRACKED = "untracked.json"

NO_EPISODES = Batch(groups=[])


def batch_name(step: int) -> str:
    return f"batch-{step:04}.json"


def scores_key(batch_key: str) -> str:
    """Each file of episodes has its scores beside it."""
    return re.sub(r"[a-z]+(-\d+)?\.json$", r"scores\1.json", batch_key)


def update_name(step: int) -> str:
    return f"update-{step:04}.json"


def upgrade_episode_config(episode: Any) -> Any:
    """Release 0.1.0 had no episode.fenced_fallback, and always fell back on fenced blocks."""
    return {"fenced_fallback": True, **episode} if isinstance(episode, dict) else episode


class Earlier(Record):
    """The run that this one goes on from, and where that left its model."""

    location: str
    model: str


class RunFile(Document):
    """What makes a folder one particular run."""

    id: str
    config: Config
    given: list[str] | None = None  # the config's keys that the user set; the first release kept no list
    model_fingerprint: str
    model_revision: str | None
    tasks_fingerprint: str
    tasks_revision: str | None = None
    harnesses: HarnessSet
    recipe_fingerprints: dict[str, str] = Field(default_factory=dict)  # of the user's own recipe files
    own_parts: list[str] = Field(default_factory=list)  # what a caller of lorimer.run put in place of ours
    goal: Goal = "train"
    earlier: Earlier | None = None
    generation: int = 0  # how many runs came before it
    seen_before: list[str] = Field(default_factory=list)  # harnesses that the base model was trained under

    @field_validator("config", mode="before")
    @classmethod
    def _as_stored(cls, config: Any) -> Any:
        if isinstance(config, dict) and "episode" in config:
            return config | {"episode": upgrade_episode_config(config["episode"])}
        return config

    @property
    def base_model(self) -> str:
        return self.earlier.model if self.earlier else self.config.model


class Notice(Document):
    text: str


class Cutoff(Document):
    """A limit has made this step of this round the last."""

    round: int
    steps: int
    reason: str

    @property
    def text(self) -> str:
        return f"training ended after step {self.steps} of round {self.round}, because {self.reason}"


class Sides(Document):
    """By a task's group, id or content. Those of withdrawn tasks stay."""

    sides: dict[str, SplitName] = Field(default_factory=dict)


class Split(Sides):
    """`seeds` has each usable task's digest, by name. The changes are since the earlier run."""

    train: list[PoolTask]
    held_out: list[PoolTask]
    skipped: list[SkippedTask]
    seeds: dict[str, str] = Field(default_factory=dict)
    added: list[str] = Field(default_factory=list)
    withdrawn: list[str] = Field(default_factory=list)


class PassRates(Document):
    tasks: dict[str, PassRate]


class Plan(Solution, Document):
    unrewritable: list[str]


class Rewrite(Record):
    """`before` and `after` are the episodes of the parent and of the child."""

    parent: str
    action: Action
    child: str | None
    technique: str | None
    failures: list[str]
    before: PassRate
    after: PassRate


class Pool(Document):
    """A round's tasks. A rewrite takes the place of its parent. `retired` ones sit the round out."""

    tasks: list[PoolTask]
    retired: list[PoolTask] = Field(default_factory=list)
    rewrites: list[Rewrite] = Field(default_factory=list)
    pass_rates: dict[str, PassRate] = Field(default_factory=dict)
    spending: ModelUsage = ModelUsage()


class Diffs(Document):
    """Of each rewrite against its parent, by the parent's name."""

    texts: dict[str, str]


class Summary(Document):
    HAS_CHECKSUM = False  # it is for other programs, and never read here

    evaluations: list[HarnessScore]

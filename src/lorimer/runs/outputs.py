"""This module defines the documents that stages write for each other, and their names in the store."""

import re
from typing import Any

from pydantic import Field, field_validator

from lorimer.config.whole import Config
from lorimer.core.records import Document, Record
from lorimer.core.records.calls import ModelUsage
from lorimer.core.records.tasks import PassRate, PoolTask, SkippedTask, SplitName
from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import Solution
from lorimer.evaluation.summary import HarnessScore
from lorimer.harness.harness_set import HarnessSet
from lorimer.reward.identity import describe_reward
from lorimer.runs.names import Goal
from lorimer.store.batches.index import BatchIndex

# At the top of the run, or in a folder of weights.
RUN_FILE = "run.json"
EVALUATION = "evaluation.json"
UNFINISHED = "unfinished.json"
SUMMARY = "summary.json"
REPORT = "report.html"
MODEL = "model"
ADAPTER = "adapter"
NEW_TASKS = "new-tasks"
KEPT = "kept"
REWARD = "reward"  # It holds the reward function's files, in a folder named by their fingerprint.
CARD = "lorimer.json"
CARD_PAGE = "README.md"
# These make a folder of weights a model that MLflow can load.
MLMODEL = "MLmodel"
MLFLOW_REQUIREMENTS = "requirements.txt"
MLFLOW_ENVIRONMENT = "python_env.yaml"
MLFLOW_TOKENIZER = "components/tokenizer"

# Inside the folder of a unit of work.
SPLIT = "split.json"
PASS_RATES = "pass-rates.json"
PLAN = "plan.json"
POOL = "pool.json"
EPISODES = "episodes.json"
DEMONSTRATIONS = "demonstrations.json"
SCORES = "scores.json"
DIFFS = "diffs.json"
JUDGEMENT = "judgement.json"
INHERITANCE = "inheritance.json"
EARLIER_PARTS = "earlier-parts.json"
REFERENCE = "reference"
# These name the trainer's state at the end of a round, and the states that it saves during one.
FINAL_STATE = "state"
INTERIM_STATE = "checkpoint"

# At the top of the run, when something has happened to it. All but the first are Notices.
CUTOFF = "cutoff.json"
SKIPPED = "skipped.json"
FAILURE = "failure.json"
PRUNED = "pruned.json"
PINNED = "pinned.json"
UNTRACKED = "untracked.json"

# This takes the place of a file of episodes that was damaged or pruned.
NO_EPISODES = BatchIndex(groups=[])


def batch_name(step: int) -> str:
    return f"batch-{step:04}.json"


def scores_key(batch_key: str) -> str:
    """Return the key of the scores that lie beside a file of episodes."""
    return re.sub(r"[a-z]+(-\d+)?\.json$", r"scores\1.json", batch_key)


def update_name(step: int) -> str:
    return f"update-{step:04}.json"


def upgrade_episode_config(episode: Any) -> Any:
    """Fill in `fenced_fallback`, which release 0.1.0 lacked because it always fell back."""
    return {"fenced_fallback": True, **episode} if isinstance(episode, dict) else episode


class StartingPoint(Record):
    """A StartingPoint is the checkpoint of an earlier run that a run copies, and trains on from.

    Round 0 stands for all that precedes RL.
    """

    run_id: str
    round: int
    step: int
    has_weights: bool  # False if they are still those of the config's model
    model_fingerprint: str | None  # of the config's model, if the earlier run loaded that
    model_revision: str | None
    seen_harnesses: list[str]
    evaluation_generation: int  # this seeds the held-out episodes, which stay those of the earlier run

    @property
    def description(self) -> str:
        if self.round:
            return f"step {self.step} of round {self.round}"
        return "the start of its RL" if self.has_weights else "its base model"


class EarlierRun(Record):
    """This names the run that a run continues from.

    With a `start`, the run copies that checkpoint. Without one, as in a series, it loads `model` in place.
    """

    location: str
    model: str
    start: StartingPoint | None = None


class RunFile(Document):
    """A RunFile is a run's run.json. It holds all that makes a folder one particular run."""

    id: str
    config: Config
    given: list[str] | None = None  # the config's keys that the user set; the first release kept no list
    model_fingerprint: str
    model_revision: str | None
    context_tokens: int | None = None  # what the model allows of the config's; the first release kept none
    tasks_fingerprint: str
    tasks_revision: str | None = None
    harnesses: HarnessSet
    recipe_fingerprints: dict[str, str] = Field(default_factory=dict)  # of the user's own recipe files
    reward_fingerprint: str | None = None  # of the reward function's files
    own_parts: list[str] = Field(default_factory=list)  # what a caller of lorimer.run put in place of ours
    goal: Goal = "train"
    earlier: EarlierRun | None = None
    generation: int = 0  # how many runs came before it
    seen_before: list[str] = Field(default_factory=list)  # harnesses that the base model was trained under

    @field_validator("config", mode="before")
    @classmethod
    def _upgrade_config(cls, config: Any) -> Any:
        if isinstance(config, dict) and "episode" in config:
            return config | {"episode": upgrade_episode_config(config["episode"])}
        return config

    @property
    def effective_config(self) -> Config:
        """The config, with the context that the run really has."""
        episode = self.config.episode.with_context(self.context_tokens or self.config.episode.context_tokens)
        return self.config.model_copy(update={"episode": episode})

    @property
    def reward_description(self) -> str:
        """A short text that is the same for two runs only if they score episodes alike."""
        return describe_reward(self.config.reward, self.reward_fingerprint)

    @property
    def base_model(self) -> str:
        """The model outside the run that it starts from, unless it has copied an earlier run's weights."""
        return self.earlier.model if self.earlier and not self.start else self.config.model

    @property
    def start(self) -> StartingPoint | None:
        return self.earlier.start if self.earlier else None

    @property
    def has_trained_before(self) -> bool:
        """Whether the run starts from weights that an earlier run has trained."""
        return self.start.has_weights if self.start else self.earlier is not None

    @property
    def evaluation_generation(self) -> int:
        return self.start.evaluation_generation if self.start else self.generation


class Inheritance(Document):
    """An Inheritance says how a run uses what it has copied from an earlier run."""

    reference_key: str | None = None
    """This is the model that RL began from. None stands for the base model."""
    loads_state: bool = False
    """The first round loads the trainer's state, which has the exact weights or the LoRA adapter."""
    keeps_optimizer: bool = False
    pass_rates: dict[str, PassRate] = Field(default_factory=dict)


class Notice(Document):
    """A Notice tells a person what has happened to a run."""

    text: str


class Cutoff(Document):
    """A Cutoff records that a limit has made this step of this round the last."""

    round: int
    steps: int
    reason: str

    @property
    def text(self) -> str:
        return f"training ended after step {self.steps} of round {self.round}, because {self.reason}"


class Sides(Document):
    """Sides records whether each task is for training or held out, by its group, id or content.

    A withdrawn task keeps its entry, so that it cannot come back on the other side.
    """

    sides: dict[str, SplitName] = Field(default_factory=dict)


class Split(Sides):
    """A Split divides a run's tasks into those to train on, those held out and those skipped.

    `seeds` has each usable task's digest, by name. `added` and `withdrawn` are since the earlier run.
    """

    train: list[PoolTask]
    held_out: list[PoolTask]
    skipped: list[SkippedTask]
    seeds: dict[str, str] = Field(default_factory=dict)
    added: list[str] = Field(default_factory=list)
    withdrawn: list[str] = Field(default_factory=list)


class PassRates(Document):
    """PassRates holds what is known of each task's pass rate, by the task's name."""

    tasks: dict[str, PassRate]


class Plan(Solution, Document):
    """A Plan is the curriculum's choice for a round, with the tasks that no writer can rewrite."""

    unrewritable: list[str]


class Rewrite(Record):
    """A Rewrite records one attempt. `before` is the parent's pass rate and `after` the child's."""

    parent: str
    action: Action
    child: str | None
    technique: str | None
    failures: list[str]
    before: PassRate
    after: PassRate


class Pool(Document):
    """A Pool holds a round's tasks, in which a rewrite takes the place of its parent.

    `retired` tasks are not trained on in this round, but the next round may take them up again.
    """

    tasks: list[PoolTask]
    retired: list[PoolTask] = Field(default_factory=list)
    rewrites: list[Rewrite] = Field(default_factory=list)
    pass_rates: dict[str, PassRate] = Field(default_factory=dict)
    spending: ModelUsage = ModelUsage()


class Diffs(Document):
    """Diffs holds the diff of each rewrite against its parent, by the parent's name."""

    texts: dict[str, str]


class Summary(Document):
    """A Summary lists every checkpoint's scores under every harness."""

    HAS_CHECKSUM = False  # it is for other programs, and never read here

    evaluations: list[HarnessScore]

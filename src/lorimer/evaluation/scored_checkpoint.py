"""This module holds the result of evaluating one checkpoint, with all that is needed to interpret it."""

from pydantic import ConfigDict, Field

from lorimer.core.records import Document, Record
from lorimer.core.records.tasks import HarnessBuild, PoolTask, SkippedTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.reward.identity import TESTS_ALONE
from lorimer.sandbox.settings import SandboxConfig


class ScoredCheckpoint(Record):
    """A scored checkpoint holds a model's scores on held-out tasks, and the conditions that they had."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    checkpoint: str
    scores: BatchScores = Field(validation_alias="sheet", serialization_alias="sheet")
    """The score of each episode. The alias is their key in `evaluation.json`."""
    tasks: list[PoolTask]
    seen: list[str] = Field(default_factory=list)
    """The harnesses that the model counts as trained under."""
    space: HarnessSpace = HarnessSpace()
    """The factors and levels that the white-box harnesses' names refer to."""
    episode: EpisodeConfig = EpisodeConfig()
    """The limits that each episode ran under."""
    builds: dict[str, HarnessBuild] = Field(default_factory=dict)
    """The version and profile of each harness."""
    reward: str = TESTS_ALONE
    """What scored the episodes, as `describe_reward` puts it."""


class StoredEvaluation(ScoredCheckpoint, Document):
    """A stored evaluation is the `evaluation.json` that `lorimer eval --out` writes."""

    model: str
    k: int
    """The k of pass@k and pass^k."""
    sandbox: SandboxConfig
    seed: int
    skipped: list[SkippedTask]

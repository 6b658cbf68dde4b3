"""One model's episodes on held-out tasks, with all that is needed to read them."""

from pydantic import Field

from lorimer.core.records import Document, HarnessBuild, PoolTask, Record, SkippedTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.sandbox.settings import SandboxConfig


class ScoredCheckpoint(Record):
    """`seen` are the harnesses that count as trained under."""

    checkpoint: str
    sheet: BatchScores
    tasks: list[PoolTask]
    seen: list[str] = Field(default_factory=list)
    space: HarnessSpace = HarnessSpace()
    episode: EpisodeConfig = EpisodeConfig()
    builds: dict[str, HarnessBuild] = Field(default_factory=dict)


class StoredEvaluation(ScoredCheckpoint, Document):
    """What `lorimer eval --out` keeps."""

    model: str
    k: int
    sandbox: SandboxConfig
    seed: int
    skipped: list[SkippedTask]

"""A note in a published model's folder on how it was trained, which `lorimer eval` reads."""

from pathlib import Path

from lorimer.config import EpisodeConfig, SandboxConfig
from lorimer.harness.space import Space
from lorimer.records import Document
from lorimer.stages.graph import Checkpoint
from lorimer.stages.run import Run
from lorimer.store.documents import find
from lorimer.store.folder import FolderStore

CARD_FILE = "lorimer.json"


class ModelCard(Document):
    """`train` and `held_out` are the run's sets. A short run may not have seen all of the first."""

    checkpoint: str
    seen_harnesses: list[str]
    train: list[str]
    held_out: list[str]
    episode: EpisodeConfig
    sandbox: SandboxConfig
    space: Space


def card_of(run: Run, checkpoint: Checkpoint) -> ModelCard:
    rounds = run.graph.checkpoints.index(checkpoint) - run.graph.checkpoints.index(
        run.graph.checkpoint_after(0)
    )
    trained = run.trained_harnesses(rounds) if checkpoint.made_by else []
    return ModelCard(
        checkpoint=checkpoint.name,
        seen_harnesses=list(dict.fromkeys([*trained, *run.file.seen_before])),
        train=run.harnesses.train,
        held_out=run.harnesses.held_out,
        episode=run.config.episode,
        sandbox=run.config.sandbox,
        space=run.harnesses.space,
    )


def read_card(folder: Path) -> ModelCard | None:
    return find(FolderStore(str(folder)), CARD_FILE, ModelCard)

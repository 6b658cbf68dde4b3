"""What a published model says of itself: how it was trained, how it scored, and how to serve it."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from lorimer.core.records import Document, Record
from lorimer.core.redaction import redact
from lorimer.evaluation.summary import HarnessScore
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.documents import load_if_exists
from lorimer.store.folder import FolderStore

if TYPE_CHECKING:
    from lorimer.gateway.template import ChatTemplate

_NO_PARSER = "fenced"


class Serving(Record):
    """`tool_format` is vLLM's name for its parser, if it has one. MODEL stands for the folder."""

    tool_format: str
    command: str


class ModelCard(Document):
    """`train` and `held_out` are the run's sets. A short run may not have seen all of the first."""

    checkpoint: str
    seen_harnesses: list[str]
    train: list[str]
    held_out: list[str]
    episode: Annotated[EpisodeConfig, BeforeValidator(outputs.upgrade_episode_config)]
    sandbox: SandboxConfig
    space: HarnessSpace
    scores: list[HarnessScore] = Field(default_factory=list)
    serving: Serving | None = None


def build_card(run: Run, checkpoint: Checkpoint, template: "ChatTemplate | None" = None) -> ModelCard:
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
        scores=[row for row in run.evaluations() if row.checkpoint in ("base", checkpoint.name)],
        serving=template and describe_serving(template, run.config.episode, run.config.engine.gpus),
    )


def read_card(folder: Path) -> ModelCard | None:
    return load_if_exists(FolderStore(str(folder)), outputs.CARD, ModelCard)


def describe_serving(template: "ChatTemplate", limits: EpisodeConfig, gpus: int) -> Serving:
    replies = template.with_thinking(limits.thinking).replies
    if (parser := replies.tool_parser) == _NO_PARSER:
        return Serving(tool_format=parser, command="lorimer serve --plain --model MODEL --port 8000")
    words = ["vllm", "serve", "MODEL", "--enable-auto-tool-choice", "--tool-call-parser", parser]
    if replies.reasoning_parser:
        words += ["--reasoning-parser", replies.reasoning_parser]
    if limits.thinking is not None:
        words += ["--default-chat-template-kwargs", json.dumps({"enable_thinking": limits.thinking})]
    # The model's own generation config would cut off tokens that training sampled.
    words += [
        "--generation-config",
        "vllm",
        "--override-generation-config",
        json.dumps({"temperature": limits.temperature}),
    ]
    words += ["--tensor-parallel-size", str(gpus)] if gpus > 1 else []
    return Serving(tool_format=parser, command=shlex.join(words))


def render_card_page(run: Run, card: ModelCard) -> str:
    """In the form of Hugging Face's model cards. It quotes no task."""
    return "\n".join(_lines(run, card)) + "\n"


def _lines(run: Run, card: ModelCard) -> Iterator[str]:
    config, split, file = run.config, run.split(), run.file
    is_on_hub = config.model.count("/") == 1 and not config.model.startswith("/")
    yield from (
        "---",
        "library_name: transformers",
        "pipeline_tag: text-generation",
        "tags: [lorimer, agent]",
    )
    yield from [f"base_model: {json.dumps(config.model)}"] * is_on_hub
    yield from ("---", "", f"# {config.model_name}", "")
    unverified = sum(not task.verified for task in split.train)
    yield (
        f"{_code(run.base_model)}, trained by reinforcement learning in the run {_code(run.location)}. "
        "These are whole weights, with any adapter merged in.\n"
    )
    yield f"- Tasks: {_code(config.tasks)} at {_code(file.tasks_revision or file.tasks_fingerprint)}"
    yield f"- Trained on: {len(split.train):,}, of which {unverified:,} have no solution to verify them"
    yield f"- Held out: {len(split.held_out):,}"
    yield from [f"- Shorter than planned: {run.cutoff.text}"] if run.cutoff else []
    yield from (
        "",
        "## Passed on held-out tasks",
        "",
        f"| harness | version | profile | trained under | before | {card.checkpoint} |",
        "|---" * 6 + "|",
    )
    before = {row.harness: f"{row.passed}/{row.episodes}" for row in card.scores if row.checkpoint == "base"}
    for row in (row for row in card.scores if row.checkpoint != "base"):
        about = (_code(row.harness), _code(row.version), row.profile or "", "yes" if row.seen else "no")
        yield f"| {' | '.join(about)} | {before.get(row.harness, '')} | {row.passed}/{row.episodes} |"
    limits = card.episode
    yield (
        f"\nAt temperature {limits.temperature:g}, "
        f"with up to {limits.max_turns} turns of {limits.reply_tokens:,} tokens "
        f"in a context of {limits.context_tokens:,}. The run's `report.html` has the intervals."
    )
    if card.serving:
        yield from ("", "## Serving", "")
        yield (
            "It was trained with `chat_template.jinja` and the tool format "
            f"`{card.serving.tool_format}`. With MODEL for this folder:"
        )
        yield from ("", f"    {card.serving.command}", "", "To score it as production will see it:", "")
        key = " --api-key-env LORIMER_API_KEY" if card.serving.tool_format == _NO_PARSER else ""
        yield (
            f"    lorimer eval --endpoint http://127.0.0.1:8000/v1{key} "
            "--model MODEL --tasks RUN --harness HARNESS"
        )


def _code(text: str) -> str:
    return f"`{' '.join(redact(text).replace('`', ' ').replace('|', ' ').split())}`"

"""This module builds a model's card, which says how it was trained, how it scored, and how to serve it."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from lorimer.core.records import Document, Record
from lorimer.core.redaction import redact
from lorimer.core.wording import format_count
from lorimer.evaluation.formatting import format_value
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, average_parts, choose_measure
from lorimer.evaluation.summary import HarnessScore
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.model.rope_scaling import RopeScaling
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.documents import load_if_exists
from lorimer.store.folder import FolderStore

if TYPE_CHECKING:
    from lorimer.gateway.template import ChatTemplate

# The tool format of a model for which vLLM has no parser.
_NO_PARSER = "fenced"


class ServingAdvice(Record):
    """ServingAdvice gives a command that serves the model as it was trained, with MODEL for its folder.

    `tool_format` is vLLM's name for the model's tool-call parser, if vLLM has one.
    """

    tool_format: str
    command: str


class ModelCard(Document):
    """A ModelCard is the lorimer.json beside a model's weights.

    `train` and `held_out` are the run's sets of harnesses. A short run may not have used all of `train`, so
    `seen_harnesses` lists those that the model has really learnt under.
    """

    checkpoint: str
    seen_harnesses: list[str]
    train: list[str]
    held_out: list[str]
    episode: Annotated[EpisodeConfig, BeforeValidator(outputs.upgrade_episode_config)]
    sandbox: SandboxConfig
    space: HarnessSpace
    scores: list[HarnessScore] = Field(default_factory=list)
    serving: ServingAdvice | None = None


def build_card(run: Run, checkpoint: Checkpoint, template: "ChatTemplate | None" = None) -> ModelCard:
    """Return the card of one of a run's checkpoints. It says how to serve the model only given a template."""
    checkpoints = run.graph.checkpoints
    rounds = checkpoints.index(checkpoint) - checkpoints.index(run.graph.checkpoint_after(0))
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
        serving=describe_serving(template, run.config.episode, run.config.engine.gpus) if template else None,
    )


def read_card(folder: Path) -> ModelCard | None:
    """Return the card in a model's folder, or None if Lorimer did not publish that model."""
    return load_if_exists(FolderStore(str(folder)), outputs.CARD, ModelCard)


def describe_serving(template: "ChatTemplate", episode: EpisodeConfig, gpus: int) -> ServingAdvice:
    """Return the command that serves a model with the parsers and sampling settings of its training."""
    replies = template.with_thinking(episode.thinking).replies
    parser = replies.tool_parser
    if parser == _NO_PARSER:
        return ServingAdvice(tool_format=parser, command="lorimer serve --plain --model MODEL --port 8000")

    command = ["vllm", "serve", "MODEL", "--enable-auto-tool-choice", "--tool-call-parser", parser]
    if replies.reasoning_parser:
        command += ["--reasoning-parser", replies.reasoning_parser]
    if episode.thinking is not None:
        command += ["--default-chat-template-kwargs", json.dumps({"enable_thinking": episode.thinking})]
    # The model's own generation config would cut off tokens that training sampled.
    command += ["--generation-config", "vllm"]
    command += ["--override-generation-config", json.dumps({"temperature": episode.temperature})]
    if gpus > 1:
        command += ["--tensor-parallel-size", str(gpus)]
    return ServingAdvice(tool_format=parser, command=shlex.join(command))


def render_card_page(run: Run, card: ModelCard, rope_scaling: RopeScaling | None) -> str:
    """Return the model's README.md, in the form of Hugging Face's model cards. It quotes no task."""
    lines = [*_render_front_matter(run), "", *_render_training(run), "", *_render_scores(run, card)]
    if rope_scaling:
        lines += ["", *_render_rope_scaling(rope_scaling)]
    if card.episode.image_edge:
        lines += ["", *_render_image_edge(card.episode.image_edge)]
    if card.serving:
        lines += ["", *_render_serving(card.serving)]
    return "\n".join(lines) + "\n"


def _render_front_matter(run: Run) -> list[str]:
    model = run.config.model
    fields = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [lorimer, agent]"]
    is_on_hub = model.count("/") == 1 and not model.startswith("/")
    if is_on_hub:
        fields.append(f"base_model: {json.dumps(model)}")
    return ["---", *fields, "---"]


def _render_training(run: Run) -> list[str]:
    split = run.load_split()
    unverified = sum(not task.verified for task in split.train)
    tasks_version = run.file.tasks_revision or run.file.tasks_fingerprint
    lines = [
        f"# {run.config.model_name}",
        "",
        f"{_as_code(run.base_model)}, trained by reinforcement learning in the run {_as_code(run.location)}. "
        "These are whole weights, with any adapter merged in.",
        "",
        f"- Tasks: {_as_code(run.config.tasks)} at {_as_code(tasks_version)}",
        f"- Trained on: {len(split.train):,}, of which {unverified:,} have no solution to verify them",
        f"- Held out: {len(split.held_out):,}",
    ]
    if run.file.earlier and run.file.start:
        lines.append(
            f"- Continues from: {_as_code(run.file.earlier.location)}, at {run.file.start.description}"
        )
    if run.cutoff:
        lines.append(f"- Shorter than planned: {run.cutoff.text}")
    return lines


def _render_scores(run: Run, card: ModelCard) -> list[str]:
    scores = run.load_held_out_scores()
    base_episodes = scores["base"].episodes
    last_episodes = scores[card.checkpoint].episodes
    is_pass_rate = choose_measure([*base_episodes, *last_episodes]) == PASS_RATE

    def format_row(row: HarnessScore) -> str:
        if is_pass_rate or row.reward is None:
            return f"{row.passed}/{row.episodes}"
        return f"{format_value(row.reward, MEAN_REWARD)} over {format_count(row.episodes, 'episode')}"

    lines = [
        f"## {'Passed' if is_pass_rate else 'Mean reward'} on held-out tasks",
        "",
        f"| harness | version | profile | trained under | before | {card.checkpoint} |",
        "|---|---|---|---|---|---|",
    ]
    before = {row.harness: format_row(row) for row in card.scores if row.checkpoint == "base"}
    for row in card.scores:
        if row.checkpoint != "base":
            cells = [
                _as_code(row.harness),
                _as_code(row.version),
                row.profile or "",
                "yes" if row.seen else "no",
                before.get(row.harness, ""),
                format_row(row),
            ]
            lines.append(f"| {' | '.join(cells)} |")

    episode = card.episode
    conditions = (
        f"At temperature {episode.temperature:g}, "
        f"with up to {episode.max_turns} turns of {episode.reply_tokens:,} tokens "
        f"in a context of {episode.context_tokens:,}. The run's `report.html` has the intervals."
    )
    parts = _render_parts(average_parts(base_episodes), average_parts(last_episodes), card.checkpoint)
    return [*lines, *parts, "", conditions]


def _render_parts(before: Mapping[str, float], after: Mapping[str, float], checkpoint: str) -> list[str]:
    names = list({**before, **after})
    if not names:
        return []
    lines = ["", f"| part of the reward, over all harnesses | before | {checkpoint} |", "|---|---|---|"]
    for name in names:
        cells = [format_value(means[name], MEAN_REWARD) if name in means else "" for means in (before, after)]
        lines.append(f"| {_as_code(name)} | {' | '.join(cells)} |")
    return lines


def _render_rope_scaling(scaling: RopeScaling) -> list[str]:
    return [
        "## Context",
        "",
        f"It was trained with YaRN at a factor of {scaling.factor:g}, and both columns above were scored so. "
        f"Its `config.json` has that scaling, which gives it {scaling.tokens:,} tokens.",
    ]


def _render_image_edge(edge: int) -> list[str]:
    return [
        "## Images",
        "",
        f"It was trained on images with at most {edge:,} pixels on their longer side. `lorimer serve` keeps "
        "that limit. Its image processor is the base model's, so any other server needs the limit set.",
    ]


def _render_serving(serving: ServingAdvice) -> list[str]:
    key_option = " --api-key-env LORIMER_API_KEY" if serving.tool_format == _NO_PARSER else ""
    return [
        "## Serving",
        "",
        f"It was trained with `chat_template.jinja` and the tool format `{serving.tool_format}`. "
        "With MODEL for this folder:",
        "",
        f"    {serving.command}",
        "",
        "To score it as production will see it:",
        "",
        f"    lorimer eval --endpoint http://127.0.0.1:8000/v1{key_option} "
        "--model MODEL --tasks RUN --harness HARNESS",
    ]


def _as_code(text: str) -> str:
    """Return text as inline code, without secrets or anything that would break out of a table's cell."""
    plain = redact(text).replace("`", " ").replace("|", " ")
    return f"`{' '.join(plain.split())}`"

"""This module runs a harness with a scripted model, to check its recipe or to show what a model would see."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.references import resolve_model
from lorimer.api.settings import build_settings
from lorimer.core.errors import HarnessError, InputError
from lorimer.core.progress import Progress
from lorimer.core.records.episodes import Episode, describe_unseen_images
from lorimer.core.redaction import read_secret_variables, redact
from lorimer.gateway.conversation import Message, Request, ToolCall
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.diagnosis import CHECK_TASK, Diagnosis, ScriptedModel, diagnose
from lorimer.harness.recipes.recipe import Recipe
from lorimer.harness.whitebox.preview import preview_calls
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.space_file import read_space
from lorimer.rollout.black_box import install_black_boxes
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment
from lorimer.rollout.rollouts import ExternalSampler, Rollouts
from lorimer.rollout.samplers import TokenizerOnlySampler
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.builtin.generator import BuiltinSpec, write_task
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

# These limits are high enough that they do not get in a harness's way.
_CHECK_LIMITS = EpisodeConfig(max_turns=12, max_seconds=120, reply_tokens=4096, context_tokens=131072)
_PREVIEW_LIMITS = EpisodeConfig(max_turns=3, reply_tokens=4096, context_tokens=131072, cache_tokens=131072)
_PREVIEW_TASK = BuiltinSpec(family="copy-file", depth=0, breadth=0, split="train", seed=0)


@dataclass(frozen=True)
class PreviewCall:
    """A preview call is one model call that a harness made, with the made-up reply that it got."""

    request: Request
    reply: Message
    new_messages: list[Message]
    """The messages that this call adds to the history, or all of them if it starts a branch."""
    starts_branch: bool


@dataclass(frozen=True)
class LoadedHarness:
    """A LoadedHarness has a recipe if it is a black box. Otherwise it is a point of the space."""

    name: str
    recipe: Recipe | None
    space: HarnessSpace


@dataclass(frozen=True)
class HarnessPreview:
    """A harness preview holds the calls that a harness makes in one short episode."""

    name: str
    space: HarnessSpace
    calls: list[PreviewCall]


@dataclass(frozen=True)
class RenderedBranch:
    """A rendered branch is the exact text that a model sees, for as long as the history only grows."""

    text: str
    tokens: int


def check_recipe(
    harness: str, model: str | None, overrides: Sequence[str], names: ArgumentNames, progress: Progress
) -> Diagnosis:
    """Run one scripted episode under a black-box harness, and diagnose what its recipe gets wrong."""
    from lorimer.components.form import FORM

    spec = HarnessSpec.parse(harness)
    recipe = spec.load_recipe()
    if recipe is None:
        raise InputError(
            f"{spec} is one of Lorimer's own, and has no recipe; `lorimer harness show` prints it"
        )
    config = build_settings(overrides, names, ["episode", "sandbox"], model=model)
    read_secret_variables(recipe.secrets, spec.name)
    asyncio.run(LocalSandboxes(config.sandbox).check())

    files = resolve_model(model or str(FORM["model"].default), names, with_weights=False)
    tokenizer = TokenizerOnlySampler(files.folder)
    context_limits = []
    if model and tokenizer.longest_context:
        context_limits.append(tokenizer.longest_context)
    if "context_tokens" in config.episode.model_fields_set:
        context_limits.append(config.episode.context_tokens)
    tokenizer.longest_context = None  # A prompt that is too long must still be measured.

    script = ScriptedModel(recipe)
    black_boxes = install_black_boxes({spec.name: recipe}, progress.say)
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        write_texts(Path(scratch), CHECK_TASK)
        assignment = Assignment("check", load_task(Path(scratch)), spec.name, 0, 0)

        async def run_episode(collector: Collector) -> Episode | str:
            try:
                return await collector.runner.run(assignment)
            except HarnessError as error:
                return redact(str(error))

        rollouts = Rollouts(tokenizer, _CHECK_LIMITS, config.sandbox, black_boxes)
        episode = rollouts.run_with_collector(
            run_episode, on_each=lambda: None, demonstrator=lambda *_: script
        )
    if isinstance(episode, Episode) and episode.unseen_images:
        progress.warn(describe_unseen_images("this episode"))
    return diagnose(spec.name, spec.profile, script, episode, min(context_limits, default=None))


def load_harness(harness: str, space_file: str | None) -> LoadedHarness:
    """Read a harness's recipe and its space, and raise if the name fits neither."""
    spec = HarnessSpec.parse(harness)
    space = read_space(space_file)
    recipe = spec.load_recipe()
    space.check(spec.source)
    return LoadedHarness(spec.name, recipe, space)


def preview_harness(harness: LoadedHarness, task_folder: Path | None, progress: Progress) -> HarnessPreview:
    """Return the calls that a harness makes on a task, or on a built-in one if none is given."""
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        if not task_folder:
            task_folder = Path(scratch)
            write_task(_PREVIEW_TASK, task_folder)
        task = load_task(task_folder)
        needs_sandbox = harness.recipe or task.mcp_servers or task.skills_dir
        if needs_sandbox:
            exchanges = _record_in_sandbox(harness.name, harness.recipe, harness.space, task, progress)
        else:
            exchanges = preview_calls(harness.space.build_options(harness.name), task.instruction)
    return HarnessPreview(harness.name, harness.space, list(_find_new_messages(exchanges)))


def render_branches(calls: Sequence[PreviewCall], model_folder: Path) -> list[RenderedBranch]:
    """Put the calls through a model's chat template, joining their tokens as the gateway does."""
    template = load_template(model_folder)
    branches: list[list[int]] = []
    previous_tool_calls: tuple[ToolCall, ...] = ()
    for call in calls:
        tools = call.request.tools
        if call.starts_branch:
            branches.append(template.encode_prompt(call.new_messages, tools))
        else:
            last_token = branches[-1][-1]
            branches[-1] += template.encode_continuation(
                call.new_messages, tools, last_token, previous_tool_calls
            )
        branches[-1] += template.encode_reply(call.reply, tools)
        previous_tool_calls = call.reply.calls
    return [RenderedBranch(template.decode_reply(tokens), len(tokens)) for tokens in branches]


def _record_in_sandbox(
    name: str, recipe: Recipe | None, space: HarnessSpace, task: Task, progress: Progress
) -> Sequence[tuple[Request, Message]]:
    """Run the task in its sandbox, with a model that says "Done" at once."""
    exchanges = []

    async def say_done(request: Request) -> ExternalReply:
        reply = Message("assistant", "Done")
        exchanges.append((request, reply))
        return ExternalReply(reply, 0, 0, False)

    asyncio.run(LocalSandboxes(SandboxConfig()).check())
    black_boxes = install_black_boxes({name: recipe} if recipe else {}, progress.say)
    rollouts = Rollouts(ExternalSampler(say_done), _PREVIEW_LIMITS, SandboxConfig(), black_boxes, space=space)
    rollouts.run([[Assignment("show", task, name, 0, 0)]])
    return exchanges


def _find_new_messages(exchanges: Sequence[tuple[Request, Message]]) -> Iterator[PreviewCall]:
    history: list[Message] = []
    previous: Request | None = None
    for request, reply in exchanges:
        has_same_tools = previous is not None and request.tools == previous.tools
        extends_history = has_same_tools and request.messages[: len(history)] == history
        new_messages = request.messages[len(history) :] if extends_history else request.messages
        yield PreviewCall(request, reply, new_messages, starts_branch=not extends_history)
        history = [*request.messages, reply]
        previous = request

"""`lorimer harness check`."""

import asyncio
import tempfile
from argparse import Namespace
from pathlib import Path

from lorimer.cli.model_settings import settings_for
from lorimer.cli.references import weights_at
from lorimer.components.form import FORM
from lorimer.core.errors import HarnessError, InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.records import Episode
from lorimer.core.redaction import read_secret_variables, redact
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.diagnosis import CHECK_TASK, Diagnosis, ScriptedModel, diagnose
from lorimer.rollout.black_box import install_black_boxes
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import TokenizerOnlySampler
from lorimer.sandbox.local import LocalSandboxes
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.reader import load_task

_ROOMY = EpisodeConfig(max_turns=12, max_seconds=120, reply_tokens=4096, context_tokens=131072)


def check(arguments: Namespace) -> int:
    spec = HarnessSpec.parse(arguments.recipe)
    if (recipe := spec.load_recipe()) is None:
        raise InputError(
            f"{spec} is one of Lorimer's own, and has no recipe; `lorimer harness show` prints it"
        )
    config = settings_for("harness check", arguments, ["episode", "sandbox"], {})
    read_secret_variables(recipe.secrets, spec.name)
    asyncio.run(LocalSandboxes(config.sandbox).check())
    tokenizer = TokenizerOnlySampler(
        weights_at(arguments.model or str(FORM["model"].default), are_loaded=False).folder
    )
    limits = [tokenizer.longest_context if arguments.model else None]
    limits += [config.episode.context_tokens] if "context_tokens" in config.episode.model_fields_set else []
    tokenizer.longest_context = None  # a prompt that is too long is measured all the same
    script, boxes = ScriptedModel(recipe), install_black_boxes({spec.name: recipe}, LiveProgress().say)
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        write_texts(Path(scratch), CHECK_TASK)
        assignment = Assignment("check", load_task(Path(scratch)), spec.name, 0, 0)

        async def play(collector: Collector) -> Episode | str:
            try:
                return await collector.runner.run(assignment)
            except HarnessError as error:
                return redact(str(error))

        episode = Rollouts(tokenizer, _ROOMY, config.sandbox, boxes).run_with_collector(
            play, lambda: None, lambda *_: script
        )
    found = diagnose(spec.name, spec.profile, script, episode, min(filter(None, limits), default=None))
    print_json(found.model_dump()) if arguments.json else _print(found)
    return int(not found.ok)


def _print(found: Diagnosis) -> None:
    tools = f"the tools {', '.join(found.tools)}" if found.tools else "no tools"
    lines = [
        ("harness", f"{found.harness} ({found.version}, {found.profile})"),
        ("dialect", ", ".join(found.dialects) or "none heard"),
        (
            "prompt",
            f"{found.prompt_tokens:,} tokens, with {tools}" if found.prompt_tokens else "none",
        ),
        ("branches", f"{found.branches} in {found.calls} calls"),
        ("task", "solved" if found.solved else "not solved"),
        *(("fix", text) for text in found.problems),
        *(("consider", text) for text in found.advice),
    ]
    for title, text in lines:
        print(f"{title:10}" + f"\n{'':10}".join(map(escape_unprintable, text.split("\n"))))

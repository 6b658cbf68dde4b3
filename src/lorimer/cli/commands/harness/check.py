"""`lorimer harness check` runs one scripted episode under a recipe, and says what to fix in it."""

from argparse import Namespace
from typing import TYPE_CHECKING

from lorimer.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    create_progress,
    get_flag_names,
)
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count

if TYPE_CHECKING:
    from lorimer.harness.recipes.diagnosis import Diagnosis

_TITLE_WIDTH = 10


def register(commands: Commands) -> None:
    command = add_command(commands, "check", check, "run one scripted episode, and say what to fix")
    command.add_argument("recipe", metavar="RECIPE", help="a recipe file, or a built-in one like codex")
    command.add_argument("--model", help=f"whose tokens to count (default: the quickstart's): {MODEL_HELP}")
    add_set_flag(command, "episode.context_tokens=32768")
    add_json_flag(command)


def check(arguments: Namespace) -> int:
    from lorimer.api.harnesses import check_recipe

    names = get_flag_names("harness check")
    diagnosis = check_recipe(arguments.recipe, arguments.model, arguments.set, names, create_progress())
    if arguments.json:
        print_json(diagnosis.model_dump())
    else:
        _print_diagnosis(diagnosis)
    return 0 if diagnosis.ok else 1


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    tools = f"the tools {', '.join(diagnosis.tools)}" if diagnosis.tools else "no tools"
    prompt = f"{diagnosis.prompt_tokens:,} tokens, with {tools}" if diagnosis.prompt_tokens else "none"
    calls = format_count(diagnosis.calls, "model call")
    branches = format_count(diagnosis.branches, "branch")

    _print_row("harness", f"{diagnosis.harness} ({diagnosis.version}, {diagnosis.profile})")
    _print_row("dialect", ", ".join(diagnosis.dialects) or "none heard")
    _print_row("prompt", prompt)
    _print_row("branches", f"{calls} formed {branches}")
    _print_row("task", "solved" if diagnosis.solved else "not solved")
    for problem in diagnosis.problems:
        _print_row("fix", problem)
    for advice in diagnosis.advice:
        _print_row("consider", advice)


def _print_row(title: str, text: str) -> None:
    lines = [escape_unprintable(line) for line in text.split("\n")]
    indented_newline = "\n" + " " * _TITLE_WIDTH
    print(title.ljust(_TITLE_WIDTH) + indented_newline.join(lines))

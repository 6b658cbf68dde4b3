"""`lorimer compare`."""

import sys
from argparse import Namespace

from lorimer.cli.evaluation import sampler_of
from lorimer.cli.references import scores_at, weights_at
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json, print_table
from lorimer.evaluation.comparison import ALL_HARNESSES, compare_models, list_caveats
from lorimer.evaluation.formatting import describe_paired_test, format_change
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.pipeline.evaluator import Exam


def compare(arguments: Namespace) -> None:
    is_fresh = arguments.tasks is not None
    if is_fresh != bool(arguments.harness):
        raise InputError("--tasks and --harness go together")
    if not is_fresh and (arguments.set or arguments.space or arguments.attempts > 1):
        raise InputError("--attempts, --space and --set are for scoring afresh, with --tasks and --harness")
    models = _played(arguments) if is_fresh else _stored(arguments.models)
    if len(models) < 2:
        raise InputError(f"there is nothing to compare {next(iter(models))} with; name another")
    _print(models, arguments.json)


def _stored(texts: list[str]) -> dict[str, ScoredCheckpoint]:
    return {label: one for text in texts for label, one in scores_at(text, len(texts) == 1).items()}


def _played(arguments: Namespace) -> dict[str, ScoredCheckpoint]:
    """All under the first one's limits."""
    weights = {text: weights_at(text) for text in arguments.models}
    if len(weights) < 2:
        raise InputError("name at least two models")
    exam = Exam("compare", arguments, next(iter(weights.values())).card, {})
    exam.check_tasks()
    models = {}
    for text, one in weights.items():
        exam.progress.say(f"scoring {text}")
        checkpoint, seen = (one.card.checkpoint, one.card.seen_harnesses) if one.card else ("base", [])
        models[text], _ = exam.sit(sampler_of(one, text, exam.config.episode), checkpoint, seen)
    return models


def _print(models: dict[str, ScoredCheckpoint], as_json: bool) -> None:
    rows = compare_models(models)
    for caveat in list_caveats(models):
        print(f"warning: {escape_unprintable(caveat)}", file=sys.stderr)
    if as_json:
        print_json({"comparisons": [row.model_dump() for row in rows]})
        return
    for candidate in list(models)[1:]:
        own = [row for row in rows if row.candidate == candidate]
        print(
            escape_unprintable(f"A is {own[0].baseline}")
            + "\n"
            + escape_unprintable(f"B is {candidate}")
            + "\n"
        )
        print_table(
            ["under", "tasks", "dropped", "A", "B", "B less A", "adjusted p", "B is"],
            [
                [
                    *(row.harnesses, row.tasks, row.dropped, f"{row.before:.0%}", f"{row.after:.0%}"),
                    *(
                        format_change(row.change),
                        f"{row.p:.2g}",
                        "within noise" if row.verdict == "noise" else row.verdict,
                    ),
                ]
                for row in own
            ],
        )
        print(f"\n{describe_paired_test(next(row for row in own if row.harnesses == ALL_HARNESSES), 'B')}\n")

"""`lorimer compare` tests whether models differ by more than noise, from stored scores or from new ones."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from lorimer.cli.arguments import Commands, add_command, get_flag_names
from lorimer.cli.commands.eval import add_evaluation_flags, build_request
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json

if TYPE_CHECKING:
    from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint


def register(commands: Commands) -> None:
    command = add_command(commands, "compare", compare, "set runs or checkpoints side by side")
    command.add_argument(
        "models",
        nargs="+",
        metavar="WHAT",
        help="RUN, RUN@CHECKPOINT or an eval's --out; with --tasks, any model. The first is the baseline",
    )
    add_evaluation_flags(command, are_required=False)


def compare(arguments: Namespace) -> None:
    from lorimer.cli.tables import print_comparisons
    from lorimer.evaluation.comparison import NothingInCommon, compare_models, list_caveats

    models = _gather_scores(arguments)
    try:
        comparisons = compare_models(models)
    except NothingInCommon as error:
        raise InputError(
            f"{error}; give --tasks and --harness to score both afresh on the same ones"
        ) from error

    for caveat in list_caveats(models):
        print(f"warning: {escape_unprintable(caveat)}", file=sys.stderr)
    if arguments.json:
        print_json({"comparisons": [comparison.model_dump() for comparison in comparisons]})
    else:
        print_comparisons(comparisons)


def _gather_scores(arguments: Namespace) -> dict[str, "ScoredCheckpoint"]:
    from lorimer.api.evaluation.scoring import load_scores, score_models
    from lorimer.api.references import NoStoredScores

    has_tasks = arguments.tasks is not None
    if has_tasks != bool(arguments.harness):
        raise InputError("--tasks and --harness go together")
    if has_tasks:
        return score_models(arguments.models, build_request(arguments, get_flag_names("compare")))

    if arguments.set or arguments.space or arguments.attempts > 1:
        raise InputError("--attempts, --space and --set are for scoring afresh, with --tasks and --harness")
    try:
        return load_scores(arguments.models)
    except NoStoredScores as error:
        raise InputError(f"{error}; to compare models, give --tasks and --harness") from error

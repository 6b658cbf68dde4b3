"""`lorimer eval` scores a model on tasks, under each of several harnesses."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lorimer.api.argument_names import ArgumentNames
from lorimer.cli.arguments import (
    HARNESS_HELP,
    MODEL_HELP,
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    add_space_flag,
    add_trust_reward_flag,
    create_progress,
    get_flag_names,
    parse_http_url,
    parse_positive_count,
)
from lorimer.core.errors import InputError
from lorimer.core.terminal import print_json

if TYPE_CHECKING:
    from lorimer.api.evaluation.models import EvaluatedModel
    from lorimer.api.evaluation.suite import EvaluationRequest


def register(commands: Commands) -> None:
    summary = "score a model on tasks, under harnesses"
    command = add_command(
        commands, "eval", evaluate, summary, is_resumable=lambda arguments: arguments.out is not None
    )
    command.add_argument("--model", required=True, help=f"{MODEL_HELP}; with --endpoint, its name there")
    add_evaluation_flags(command, are_required=True)
    command.add_argument(
        "--k", type=parse_positive_count, metavar="K", help="for pass@K and pass^K (default: all attempts)"
    )
    command.add_argument(
        "--seen",
        nargs="+",
        action="extend",
        default=[],
        metavar="H",
        help="harnesses that it was trained under",
    )

    server = command.add_mutually_exclusive_group()
    server.add_argument("--endpoint", metavar="URL", help="a chat API, like http://host:8000/v1")
    server.add_argument(
        "--engine-url", type=parse_http_url, metavar="URL", help="a vLLM server, sampled as in training"
    )
    command.add_argument("--api", choices=["openai", "anthropic"], help="the endpoint's (default: openai)")
    command.add_argument("--api-key-env", metavar="NAME", help="the variable that holds the endpoint's key")
    command.add_argument(
        "--out",
        metavar="DIR",
        help="a new folder, for a report and for `lorimer compare`; the same again resumes",
    )


def add_evaluation_flags(command: ArgumentParser, are_required: bool) -> None:
    """Add the flags that say what to score on. `lorimer compare` has them too."""
    command.add_argument(
        "--tasks",
        required=are_required,
        metavar="PATH",
        help="a task, a folder of them, a file of rows, or a run for its held-out tasks",
    )
    command.add_argument(
        "--harness",
        required=are_required,
        nargs="+",
        action="extend",
        metavar="H",
        help=f"{HARNESS_HELP}; or the sets train, held-out and all",
    )
    command.add_argument(
        "--attempts", type=parse_positive_count, default=1, metavar="N", help="per task and harness"
    )
    add_space_flag(command)
    add_set_flag(command, "episode.max_turns=6")
    add_trust_reward_flag(command)
    add_json_flag(command)


def build_request(
    arguments: Namespace, names: ArgumentNames, seen: Sequence[str] = ()
) -> "EvaluationRequest":
    """Read the flags that `add_evaluation_flags` declared."""
    from lorimer.api.evaluation.suite import EvaluationRequest

    return EvaluationRequest(
        tasks=arguments.tasks,
        harnesses=arguments.harness,
        progress=create_progress(),
        attempts=arguments.attempts,
        seen=seen,
        space=arguments.space,
        overrides=arguments.set,
        trusts_reward=arguments.trust_reward,
        names=names,
    )


def evaluate(arguments: Namespace) -> None:
    from lorimer.api.evaluation.scoring import evaluate_model
    from lorimer.cli.tables import print_analysis
    from lorimer.evaluation.analysis import analyse_checkpoint
    from lorimer.evaluation.similarity import measure_similarity

    k = arguments.k or arguments.attempts
    if k > arguments.attempts:
        raise InputError(f"--k {k} needs --attempts {k} or more")
    names = get_flag_names("eval")
    request = build_request(arguments, names, arguments.seen)
    result = evaluate_model(_choose_model(arguments, names), request, k, arguments.out)

    analysis = analyse_checkpoint(result.evaluation, k)
    similarity = measure_similarity([result.evaluation])
    if arguments.json:
        print_json(
            {
                "evaluations": [score.model_dump() for score in result.scores],
                **analysis.model_dump(),
                "similarity": similarity.model_dump() if similarity else None,
            }
        )
    else:
        print_analysis(analysis, similarity)
    if result.report:
        request.progress.say(f"the report is {result.report}")


def _choose_model(arguments: Namespace, names: ArgumentNames) -> "EvaluatedModel":
    from lorimer.api.evaluation.models import EndpointModel, TokenModel

    if arguments.endpoint is not None:
        api = arguments.api or "openai"
        return EndpointModel(arguments.model, arguments.endpoint, api, arguments.api_key_env, names)
    if arguments.api or arguments.api_key_env:
        raise InputError("--api and --api-key-env go with --endpoint")
    return TokenModel(arguments.model, names, engine_url=arguments.engine_url)

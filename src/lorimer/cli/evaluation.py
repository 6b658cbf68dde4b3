"""`lorimer eval`."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ValidationError

from lorimer.cli.analysis_tables import print_analysis
from lorimer.cli.exam import Exam
from lorimer.cli.model_settings import roomy_limits
from lorimer.cli.output import print_json
from lorimer.cli.references import Weights, weights_at
from lorimer.engine.settings import EpisodeConfig
from lorimer.engine.weights import KEY_VARIABLE
from lorimer.errors import InfrastructureError, InputError
from lorimer.evaluation.analysis import analyse
from lorimer.evaluation.scored import Evaluation
from lorimer.evaluation.scores import rows
from lorimer.evaluation.similarity import similarity
from lorimer.gateway.conversation import Message, Request, Tool, text_schema
from lorimer.gateway.outside import OutsideModel
from lorimer.gateway.relay import is_too_long
from lorimer.gateway.settings import EndpointConfig
from lorimer.records import Batch
from lorimer.report.page import write_evaluation_report
from lorimer.runs import outputs
from lorimer.stages.model_card import ModelCard
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.store.locations import open_store
from lorimer.validation import explain_value, first_problem

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Outsider
    from lorimer.rollout.samplers import Sampler

# The exam, what gives the model once the tasks are checked, and what is known of its training.
_Setup = tuple[Exam, Callable[[], "Sampler | Outsider"], ModelCard | None]
_ENDPOINT_CONTEXT, _ENDPOINT_CONCURRENCY = 131072, 8


def evaluate(arguments: Namespace) -> None:
    k = arguments.k or arguments.attempts
    if k > arguments.attempts:
        raise InputError(f"--k {k} needs --attempts {k} or more")
    out = _empty_store(arguments.out)
    exam, model, card = (_at_endpoint if arguments.endpoint is not None else _with_weights)(arguments)
    seen = [*(card.seen_harnesses if card else ()), *exam.seen]
    exam.check_tasks()
    scored, batch = exam.sit(model(), card.checkpoint if card else "base", seen)
    settings = exam.config.model_dump(include={"sandbox", "seed"})
    evaluation = Evaluation(**dict(scored), **settings, model=arguments.model, k=k, skipped=exam.skipped)
    order = list(dict.fromkeys(episode.harness for episode in scored.sheet.episodes))
    table = sorted(
        rows(scored.checkpoint, scored.sheet.episodes, seen, scored.builds),
        key=lambda row: order.index(row.harness),
    )
    analysis, alike = analyse(scored, k), similarity([scored])
    if arguments.json:
        evaluations = [row.model_dump() for row in table]
        print_json(
            {"evaluations": evaluations, **analysis.model_dump(), "similarity": alike and alike.model_dump()}
        )
    else:
        print_analysis(analysis, alike)
    if out:
        _keep(out, evaluation, batch, outputs.Summary(evaluations=table))
        exam.progress.say(f"the report is {out.locate(outputs.REPORT)}")


def sampler_of(
    weights: Weights, name: str, limits: EpisodeConfig, engine_url: str | None = None
) -> "Sampler":
    from lorimer.rollout.samplers import Endpoint, InProcess, Served, TokenizerOnly

    if engine_url:
        return Served(Endpoint(engine_url, os.environ.get(KEY_VARIABLE), name), TokenizerOnly(weights.folder))
    from lorimer.model.policy import Policy

    return InProcess(Policy(weights.folder, limits.context_tokens))


def _with_weights(arguments: Namespace) -> _Setup:
    if arguments.api or arguments.api_key_env:
        raise InputError("--api and --api-key-env go with --endpoint")
    weights = weights_at(arguments.model, are_loaded=not arguments.engine_url)
    exam = Exam("eval", arguments, weights.card, {})
    return (
        exam,
        partial(sampler_of, weights, arguments.model, exam.config.episode, arguments.engine_url),
        weights.card,
    )


def _at_endpoint(arguments: Namespace) -> _Setup:
    endpoint = _endpoint(arguments)
    limits = roomy_limits(arguments, _ENDPOINT_CONTEXT) | {"concurrency": _ENDPOINT_CONCURRENCY}
    exam = Exam("eval", arguments, None, {"episode": limits})
    outsider = _outsider(endpoint, exam.config.episode)
    return exam, lambda: outsider, None


def _endpoint(arguments: Namespace) -> EndpointConfig:
    try:
        return EndpointConfig(
            url=arguments.endpoint,
            model=arguments.model,
            api=arguments.api or "openai",
            api_key_env=arguments.api_key_env,
        )
    except ValidationError as error:
        raise InputError(f"--endpoint: {explain_value(first_problem(error)[1])}") from error


def _outsider(endpoint: EndpointConfig, limits: EpisodeConfig) -> "Outsider":
    """One call with a tool, so that a wrong address or key, or a server without tool calls, is found now."""
    from lorimer.rollout.rollouts import Outsider

    model, tool = (
        OutsideModel(endpoint, "--endpoint", limits.temperature),
        Tool("bash", "run it", text_schema("command")),
    )
    request = Request([Message("user", "Say OK.")], (tool,), max_tokens=limits.reply_tokens)
    try:
        asyncio.run(model.ask(request, retries=1))
    except InfrastructureError as error:
        remedy = f"; --set episode.reply_tokens below {limits.reply_tokens}" if is_too_long(error) else ""
        raise InputError(f"{error}{remedy}") from error
    return Outsider(model.ask)


def _empty_store(location: str | None) -> Store | None:
    store = None if location is None else open_store(location)
    if store and store.names():
        raise InputError(f"--out {location} holds files; choose an empty or new folder")
    return store


def _keep(store: Store, evaluation: Evaluation, batch: Batch, summary: outputs.Summary) -> None:
    save(store, outputs.EPISODES, batch, indent=None)
    save(store, outputs.SUMMARY, summary)
    save(store, outputs.EVALUATION, evaluation, indent=None)
    write_evaluation_report(store)

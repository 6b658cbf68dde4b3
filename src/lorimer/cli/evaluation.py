"""`lorimer eval`."""

import asyncio
import hashlib
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ValidationError

from lorimer.cli.analysis_tables import print_analysis
from lorimer.cli.eval_folder import EvalFolder
from lorimer.cli.model_settings import roomy_limits
from lorimer.cli.references import Weights, weights_at
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.records import Batch
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.core.terminal import print_json
from lorimer.evaluation.analysis import analyse_checkpoint
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.evaluation.similarity import measure_similarity
from lorimer.evaluation.summary import score_by_harness
from lorimer.gateway.conversation import Message, Request, Tool, make_text_schema
from lorimer.gateway.external import ExternalModel
from lorimer.gateway.relay import is_context_overflow
from lorimer.gateway.settings import EndpointConfig, EpisodeConfig
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.loading.source import fingerprint
from lorimer.pipeline.evaluator import Exam
from lorimer.pipeline.publishing.model_card import ModelCard
from lorimer.rollout.collect import Journal
from lorimer.runs import outputs

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import ExternalSampler
    from lorimer.rollout.samplers import Sampler

_ENDPOINT_CONTEXT, _ENDPOINT_CONCURRENCY = 131072, 8
_TOKENIZER_FILES = ("chat_template.jinja", "tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class _Setup:
    exam: Exam
    load_model: Callable[[], "Sampler | ExternalSampler"]
    identify_model: Callable[[], object]
    card: ModelCard | None


def evaluate(arguments: Namespace) -> None:
    k = arguments.k or arguments.attempts
    if k > arguments.attempts:
        raise InputError(f"--k {k} needs --attempts {k} or more")
    out = None if arguments.out is None else EvalFolder(arguments.out)
    setup = _with_weights(arguments) if arguments.endpoint is None else _at_endpoint(arguments)
    if out is None:
        _score(setup, arguments, k, None)
        return
    progress = setup.exam.progress
    with out.journal({"model": setup.identify_model(), **setup.exam.conditions()}, progress) as journal:
        out.finish(*_score(setup, arguments, k, journal), progress)
    progress.say(f"the report is {out.store.locate(outputs.REPORT)}")


def _score(
    setup: _Setup, arguments: Namespace, k: int, journal: Journal | None
) -> tuple[StoredEvaluation, Batch, outputs.Summary]:
    """Play the episodes and print their scores."""
    exam = setup.exam
    card = setup.card
    seen = [*(card.seen_harnesses if card else ()), *exam.seen]
    exam.check_tasks()
    scored, batch = exam.sit(setup.load_model(), card.checkpoint if card else "base", seen, journal)
    settings = exam.config.model_dump(include={"sandbox", "seed"})
    evaluation = StoredEvaluation(
        **dict(scored), **settings, model=arguments.model, k=k, skipped=exam.skipped
    )
    order = list(dict.fromkeys(episode.harness for episode in scored.sheet.episodes))
    table = sorted(
        score_by_harness(scored.checkpoint, scored.sheet.episodes, seen, scored.builds),
        key=lambda row: order.index(row.harness),
    )
    analysis, alike = analyse_checkpoint(scored, k), measure_similarity([scored])
    if arguments.json:
        evaluations = [row.model_dump() for row in table]
        print_json(
            {"evaluations": evaluations, **analysis.model_dump(), "similarity": alike and alike.model_dump()}
        )
    else:
        print_analysis(analysis, alike)
    return evaluation, batch, outputs.Summary(evaluations=table)


def sampler_of(
    weights: Weights, name: str, limits: EpisodeConfig, engine_url: str | None = None
) -> "Sampler":
    from lorimer.rollout.samplers import EmbeddedSampler, RemoteSampler, ServerEndpoint, TokenizerOnlySampler

    if engine_url:
        return RemoteSampler(
            ServerEndpoint(engine_url, os.environ.get(KEY_VARIABLE), name),
            TokenizerOnlySampler(weights.folder),
        )
    from lorimer.model.policy import Policy

    return EmbeddedSampler(Policy(weights.folder, limits.context_tokens))


def _with_weights(arguments: Namespace) -> _Setup:
    if arguments.api or arguments.api_key_env:
        raise InputError("--api and --api-key-env go with --endpoint")
    weights = weights_at(arguments.model, are_loaded=not arguments.engine_url)
    from lorimer.gateway.template import load_template

    exam = Exam("eval", arguments, weights.card, {})
    load_template(weights.folder).configure(exam.config.episode)  # refuses a template that we cannot read
    return _Setup(
        exam,
        partial(sampler_of, weights, arguments.model, exam.config.episode, arguments.engine_url),
        partial(_identity_of, weights, arguments),
        weights.card,
    )


def _identity_of(weights: Weights, arguments: Namespace) -> list[str]:
    """The weights of a server are not on this machine, so there the model's name counts too."""
    files = [weights.folder / name for name in _TOKENIZER_FILES]
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
    return [fingerprint(weights.folder), *digests, arguments.model if arguments.engine_url else ""]


def _at_endpoint(arguments: Namespace) -> _Setup:
    endpoint = _endpoint(arguments)
    limits = roomy_limits(arguments, _ENDPOINT_CONTEXT) | {"concurrency": _ENDPOINT_CONCURRENCY}
    exam = Exam("eval", arguments, None, {"episode": limits})
    outsider = _outsider(endpoint, exam.config.episode)
    return _Setup(exam, lambda: outsider, lambda: [arguments.endpoint, endpoint.model, endpoint.api], None)


def _endpoint(arguments: Namespace) -> EndpointConfig:
    try:
        return EndpointConfig(
            url=arguments.endpoint,
            model=arguments.model,
            api=arguments.api or "openai",
            api_key_env=arguments.api_key_env,
        )
    except ValidationError as error:
        raise InputError(f"--endpoint: {explain_value(pick_first_problem(error)[1])}") from error


def _outsider(endpoint: EndpointConfig, limits: EpisodeConfig) -> "ExternalSampler":
    """One call with a tool, so that a wrong address or key, or a server without tool calls, is found now."""
    from lorimer.rollout.rollouts import ExternalSampler

    model, tool = (
        ExternalModel(endpoint, "--endpoint", limits.temperature),
        Tool("bash", "run it", make_text_schema("command")),
    )
    request = Request([Message("user", "Say OK.")], (tool,), max_tokens=limits.reply_tokens)
    try:
        asyncio.run(model.ask(request, retries=1))
    except InfrastructureError as error:
        remedy = (
            f"; --set episode.reply_tokens below {limits.reply_tokens}" if is_context_overflow(error) else ""
        )
        raise InputError(f"{error}{remedy}") from error
    return ExternalSampler(model.ask)

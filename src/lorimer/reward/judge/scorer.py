"""This module asks the judge for an episode's score, and asks again if its reply cannot be used."""

import asyncio
import math
import re
import time

from lorimer.core.errors import InfrastructureError, InputError, NonRetryableError, ScoringError
from lorimer.core.records.calls import ModelUsage
from lorimer.core.records.texts import SourceScore
from lorimer.core.redaction import redact
from lorimer.core.wording import format_count
from lorimer.gateway.conversation import Message
from lorimer.gateway.external import ExternalModel, ExternalReply, RequestRefused
from lorimer.gateway.metered import BudgetSpent, MeteredModel, estimate_tokens
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.reward.judge.prompt import REPAIR_TOKENS, JudgePrompt, UnusableReply, Verdict
from lorimer.reward.judge.rubric import fill_rubric, find_rubric_problem
from lorimer.reward.judge.settings import JudgeConfig
from lorimer.reward.judge.transcript import FittedTranscript, fit_transcript

# OpenAI, Anthropic, vLLM, SGLang and llama.cpp each word this error in their own way.
_TOO_LONG = re.compile(r"context (length|size|window|limit)|too long|too large|maximum model length", re.I)
_MIN_TRANSCRIPT_TOKENS = 200
_MAX_REASON_CHARACTERS = 4000
_MAX_QUOTED_CHARACTERS = 200
# A process learns this often what the run's other processes have taken from the budget.
_BUDGET_POLL_SECONDS = 5


class JudgeBudgetSpent(NonRetryableError):
    """The judge has used its `token_budget`, so no further episode can be scored."""


def count_transcript_room(config: JudgeConfig, rubric: str) -> int:
    """Return how many tokens a transcript may have beside this rubric, a reply and a second request."""
    prompt_tokens = sum(estimate_tokens(message.content) for message in JudgePrompt(rubric, "").messages)
    return config.context_tokens - config.max_tokens - prompt_tokens - REPAIR_TOKENS


def find_task_problem(config: JudgeConfig, fields: dict[str, object]) -> str | None:
    """Return why the judge cannot score a task that has these fields, or None if it can."""
    problem = find_rubric_problem(config.rubric, fields)
    if problem:
        return problem
    if count_transcript_room(config, fill_rubric(config.rubric, fields)) < _MIN_TRANSCRIPT_TOKENS:
        return (
            "the rubric leaves no room for a transcript; "
            "raise reward.judge.context_tokens, or lower reward.judge.max_tokens"
        )
    return None


class Judge:
    """A Judge is the `Scorer` that asks a model. It belongs to one event loop."""

    def __init__(self, config: JudgeConfig, meter: JudgeMeter) -> None:
        self._config = config
        self._meter = meter
        self._endpoint = ExternalModel(config, "reward.judge", config.temperature)
        self._model = MeteredModel(self._endpoint.ask, config, meter.usage.tokens)
        self._other_tokens = 0
        self._last_poll = -math.inf
        self._polling = asyncio.Lock()

    async def score(self, episode: RewardEpisode) -> SourceScore:
        problem = find_task_problem(self._config, episode.task)
        if problem:
            raise InputError(f"reward.judge: {problem}")
        rubric = fill_rubric(self._config.rubric, episode.task)

        room = count_transcript_room(self._config, rubric)
        max_images = 0 if self._endpoint.takes_images is False else self._config.max_images
        while True:
            transcript = await asyncio.to_thread(fit_transcript, episode.messages, room, max_images)
            try:
                verdict = await self._ask_for_verdict(JudgePrompt(rubric, transcript.text, transcript.images))
                explanation = _explain(verdict, transcript, self._endpoint.takes_images is False)
                return SourceScore(value=verdict.score, explanation=explanation)
            except InfrastructureError as error:
                is_refused = isinstance(error, RequestRefused)
                is_too_long = is_refused and _TOO_LONG.search(str(error))
                if is_refused and transcript.images and not is_too_long:
                    max_images = 0  # The policy may have made that image, and must not escape its score.
                    continue
                # The count of tokens is an estimate, which is too low for text such as tables of numbers.
                room = min(room, transcript.tokens) // 2
                if not is_too_long or room < _MIN_TRANSCRIPT_TOKENS:
                    raise ScoringError(str(error)) from error

    async def _ask_for_verdict(self, prompt: JudgePrompt) -> Verdict:
        repair: list[Message] = []
        for _ in range(self._config.attempts):
            reply = await self._call([*prompt.messages, *repair])
            text = reply.message.content
            if reply.is_cut and reply.input_tokens + self._config.max_tokens > self._config.context_tokens:
                raise RequestRefused(
                    f"reward.judge: a prompt of {reply.input_tokens:,} tokens was too long to leave room "
                    "for the reply (reward.judge.context_tokens)"
                )
            try:
                if reply.is_cut:  # A score in it may be a draft, or the start of another number.
                    raise UnusableReply("was cut off at its limit of tokens (reward.judge.max_tokens)")
                return prompt.read_verdict(text)
            except UnusableReply as problem:
                repair = prompt.build_repair(text, problem)
                failure = f"its last reply {problem}: {redact(text)[-_MAX_QUOTED_CHARACTERS:]!r}"

        attempts = format_count(self._config.attempts, "attempt")
        raise ScoringError(f"reward.judge: {self._config.model} gave no verdict in {attempts}; {failure}")

    async def _call(self, messages: list[Message]) -> ExternalReply:
        if self._config.token_budget:
            await self._deduct_other_processes()
        try:
            reply = await self._model.call(messages)
        except BudgetSpent:
            raise JudgeBudgetSpent(
                f"the judge has used {self._other_tokens + self._meter.usage.tokens:,} tokens, and "
                f"reward.judge.token_budget ({self._config.token_budget:,}) does not cover another call. "
                "No episode was scored without it. Raise that setting and repeat the command"
            ) from None

        cost = self._config.compute_cost(reply.input_tokens, reply.output_tokens)
        self._meter.usage += ModelUsage(
            calls=1, input_tokens=reply.input_tokens, output_tokens=reply.output_tokens, cost=cost
        )
        try:
            await asyncio.to_thread(self._meter.save)
        except asyncio.CancelledError:
            self._meter.save()  # The call has been paid for, although its episode is being stopped.
            raise
        return reply

    async def _deduct_other_processes(self) -> None:
        async with self._polling:
            if time.monotonic() - self._last_poll < _BUDGET_POLL_SECONDS:
                return
            other_tokens = await asyncio.to_thread(self._meter.count_other_tokens)
            self._model.deduct(other_tokens - self._other_tokens)
            self._other_tokens = other_tokens
            self._last_poll = time.monotonic()


def _explain(verdict: Verdict, transcript: FittedTranscript, reads_text_only: bool) -> str:
    # The end is kept, because a model that thinks aloud concludes there.
    reasons = redact(verdict.reasons)
    if len(reasons) > _MAX_REASON_CHARACTERS:
        reasons = f"…{reasons[-_MAX_REASON_CHARACTERS:]}"
    paragraphs = [reasons, transcript.notice, _describe_unseen_images(transcript, reads_text_only)]
    return "\n\n".join(filter(None, paragraphs)).strip()


def _describe_unseen_images(transcript: FittedTranscript, reads_text_only: bool) -> str:
    images = format_count(transcript.image_count, "image")
    if transcript.image_count and reads_text_only:
        return f"The judge reads text only, so it did not see this episode's {images} (reward.judge.images)."
    if len(transcript.images) < transcript.image_count:
        settings = "reward.judge.max_images and context_tokens"
        return f"The judge saw {len(transcript.images)} of this episode's {images} ({settings})."
    return ""

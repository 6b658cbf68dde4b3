"""The engine behind a vLLM server's completions route."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import numpy as np
import orjson
import tenacity

from lorimer.core.errors import InfrastructureError, InputError, WeightsChangedError
from lorimer.core.seeds import derive_seed
from lorimer.inference.engine import Generation, Sampling
from lorimer.inference.weight_sync import MARK_HEADER, VERSION_HEADER, headers_for, replicas_in

# A harness that sees an error changes its history, so a call waits out an engine's restart.
_MAX_ATTEMPTS = 6
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, exp_base=4, max=30)  # about 50 s in all
_PROMPT_ECHO = b'"prompt_token_ids":['
_CONNECT_SECONDS = 10
_REPLY_SECONDS = 1800
# Left out, these would come from the model's generation config, and change the distribution sampled.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class _NoAnswer(InfrastructureError):
    """The engine could not be reached, or did not reply in time."""


class _ErrorAnswer(InfrastructureError):
    def __init__(self, status: int, answer: bytes) -> None:
        super().__init__(f"the engine answered {status}: {answer[:300].decode(errors='replace')}")
        self.status = status


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _ErrorAnswer):
        return error.status >= 500 or error.status == 429
    return isinstance(error, _NoAnswer)


class _Replica:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        base: str,
        card: Any,
        stop_tokens: frozenset[int],
        mark: str | None,
    ) -> None:
        self.longest_context: int | None = card.get("max_model_len")
        self.model = str(card["id"])
        self._session = session
        self._base, self._mark = base, mark
        self._loss: InfrastructureError | None = None
        self._fixed = {
            "model": card["id"],
            "stop_token_ids": sorted(stop_tokens),
            "logprobs": 0,
            "return_token_ids": True,
            **_PLAIN_SAMPLING,
        }

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """A reply that a change of weights cuts short goes on with the new ones."""
        said = Generation([], [], [])
        while True:
            asked = {
                "prompt": np.asarray([*prompt, *said.tokens] if said.tokens else prompt),
                "max_tokens": sampling.max_tokens - len(said.tokens),
                "temperature": sampling.temperature,
                "seed": derive_seed(sampling.seed, len(said.tokens)) if said.tokens else sampling.seed,
            }
            body = orjson.dumps(self._fixed | asked, option=orjson.OPT_SERIALIZE_NUMPY)
            answer, version = await self._post("/v1/completions", body)
            try:
                choice = orjson.loads(_without_prompt(answer))["choices"][0]
                was_cut, tokens = choice.get("finish_reason") == "abort", list(choice["token_ids"])
                said.logprobs.extend(choice["logprobs"]["token_logprobs"] if tokens else ())
            except (ValueError, LookupError, TypeError) as error:
                raise InfrastructureError("the engine's answer lacks token ids or logprobs") from error
            said.tokens.extend(tokens)
            said.versions.extend([] if version is None else [int(version)] * len(tokens))
            if not was_cut or len(said.tokens) == sampling.max_tokens:
                return said
            if version is None and not tokens:
                raise InfrastructureError("the engine gave up a reply")

    async def tokens_of(self, text: str) -> list[int] | None:
        """None if the server does not say."""
        body = orjson.dumps({"model": self.model, "prompt": text, "add_special_tokens": False})
        try:
            return list(orjson.loads((await self._post("/tokenize", body))[0])["tokens"])
        except (_ErrorAnswer, ValueError, LookupError, TypeError):
            return None

    def raise_if_lost(self) -> None:
        if self._loss:
            raise self._loss

    async def _post(self, route: str, body: bytes) -> tuple[bytes, str | None]:
        """Once one call has waited in vain, the others try only once, until the engine is back."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(1 if self._loss else _MAX_ATTEMPTS),
            reraise=True,
        )
        try:
            return await retrying(self._post_once, route, body)
        except InfrastructureError as error:
            if _is_transient(error):
                self._loss = error
            raise

    async def _post_once(self, route: str, body: bytes) -> tuple[bytes, str | None]:
        try:
            async with self._session.post(self._base + route, data=body) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _NoAnswer(f"the engine did not answer: {str(error) or 'it timed out'}") from error
        if not response.ok:
            raise _ErrorAnswer(response.status, answer)
        if self._mark and response.headers.get(MARK_HEADER, self._mark) != self._mark:
            raise WeightsChangedError(
                f"the model server at {self._base} has been restarted, or given other weights"
            )
        self._loss = None
        return answer, response.headers.get(VERSION_HEADER)


def _without_prompt(answer: bytes) -> bytes:
    """The echo of the prompt is nearly all of a long call's answer."""
    start = answer.find(_PROMPT_ECHO)
    return answer if start < 0 else answer[: start + len(_PROMPT_ECHO)] + answer[answer.index(b"]", start) :]


class RemoteEngine:
    """An episode stays on one replica, which has its prefix cached."""

    def __init__(self, replicas: Sequence[_Replica]) -> None:
        self.replicas, self.model = replicas, replicas[0].model
        self.longest_context = min(filter(None, (one.longest_context for one in replicas)), default=None)

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        return await self.replicas[sampling.episode % len(self.replicas)].generate(prompt, sampling)

    def raise_if_lost(self) -> None:
        for replica in self.replicas:
            replica.raise_if_lost()


@asynccontextmanager
async def connect_engine(
    url: str, key: str | None, model: str, stop_tokens: frozenset[int], mark: str | None = None
) -> AsyncIterator[RemoteEngine]:
    """Samples from each replica's model of that name, or else from its only one."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers_for(key),
        timeout=aiohttp.ClientTimeout(total=_REPLY_SECONDS, sock_connect=_CONNECT_SECONDS),
    ) as session:
        cards = {base: await _card(session, base, model) for base in replicas_in(url)}
        yield RemoteEngine([_Replica(session, base, card, stop_tokens, mark) for base, card in cards.items()])


async def _card(session: aiohttp.ClientSession, base: str, model: str) -> Any:
    try:
        quickly = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        async with session.get(f"{base}/v1/models", timeout=quickly, raise_for_status=True) as response:
            cards = orjson.loads(await response.read())["data"]
        card = next((card for card in cards if card["id"] == model), cards[0])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        cause = str(error) or "it timed out"
        raise InfrastructureError(f"no engine lists a model at {base}/v1/models: {cause}") from error
    if card["id"] != model and len(cards) > 1:
        names = ", ".join(str(other["id"]) for other in cards)
        raise InputError(
            f"the engine serves {names}; none is called {model} (`lorimer serve` takes --engine-model)"
        )
    return card

"""This module calls the writing model, and stores every reply as it arrives.

A resumed run therefore pays for no call twice.
"""

import asyncio

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.core.records import Document
from lorimer.core.records.calls import ModelUsage
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.metered import Ask, BudgetSpent, MeteredModel
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists, save
from lorimer.synthesis.settings import WriterConfig

CALLS = "writer-calls"  # the folder of the store that holds the replies


class StoredCall(Document):
    """A stored call holds one reply of the writing model, and the tokens that it took."""

    text: str
    is_cut: bool
    """Whether the limit on tokens truncated the reply."""
    input_tokens: int
    output_tokens: int


def count_spent_tokens(store: Store) -> int:
    """Return the input and output tokens of all the calls in a store."""
    names = [name for name in store.names(CALLS) if name.endswith(".json")]
    calls = [load(store, f"{CALLS}/{name}", StoredCall) for name in names]
    return sum(call.input_tokens + call.output_tokens for call in calls)


class WriterClient:
    """A client makes the calls of one stage. Once the model has failed, it makes no further call."""

    def __init__(self, ask: Ask, config: WriterConfig, store: Store) -> None:
        self.failure: InfrastructureError | None = None
        self._ask = ask
        self._config = config
        self._store = store
        self._calls: list[StoredCall] = []
        spent_tokens = count_spent_tokens(store) if config.token_budget else 0
        self._model = MeteredModel(self._ask_unless_failed, config, spent_tokens)

    @property
    def usage(self) -> ModelUsage:
        """The tokens and cost of the calls that it has returned, including those found in the store."""
        input_tokens = sum(call.input_tokens for call in self._calls)
        output_tokens = sum(call.output_tokens for call in self._calls)
        cost = self._config.compute_cost(input_tokens, output_tokens)
        return ModelUsage(
            calls=len(self._calls), input_tokens=input_tokens, output_tokens=output_tokens, cost=cost
        )

    async def call(self, key: str, messages: list[Message]) -> StoredCall:
        """Return the reply that is stored under `key`, or else ask the model and store its reply.

        The key is not a hash of the messages, because the gate's output in them may differ from run to run.
        """
        store_key = f"{CALLS}/{key}.json"
        call = await asyncio.to_thread(load_if_exists, self._store, store_key, StoredCall)
        if call is None:
            call = await self._call_model(messages)
            # Nothing is awaited between the reply and this line, so an interrupt cannot lose the reply.
            save(self._store, store_key, call)
        self._calls.append(call)
        return call

    async def _call_model(self, messages: list[Message]) -> StoredCall:
        try:
            reply = await self._model.call(messages)
        except BudgetSpent:
            raise TaskError("writer.token_budget is spent") from None
        return StoredCall(
            text=reply.message.content,
            is_cut=reply.is_cut,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
        )

    async def _ask_unless_failed(self, request: Request) -> ExternalReply:
        if self.failure:
            raise self.failure
        try:
            return await self._ask(request)
        except InfrastructureError as error:
            self.failure = error
            raise

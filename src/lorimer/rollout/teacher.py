"""Demonstrations from another model.

The teacher gets the harness's conversation and tools in its own API. Its replies are then written
in the policy's format, so the policy learns them as it would have had to say them.
"""

import asyncio
from dataclasses import replace

from lorimer.core.errors import InfrastructureError, InputError
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.outside import OutsideModel
from lorimer.gateway.recording import Author
from lorimer.gateway.settings import EndpointConfig
from lorimer.rollout.episode import Assignment, Manners


class Teacher:
    def __init__(self, config: EndpointConfig) -> None:
        self._model = OutsideModel(config, "warm_start.teacher")

    def __call__(self, assignment: Assignment, manners: Manners) -> Author:
        return self._reply

    def check(self) -> None:
        """One short call, so that a wrong address, key or name is found before any other work."""
        try:
            asyncio.run(self._model.ask(Request([Message("user", "Say OK.")]), retries=0))
        except InfrastructureError as error:
            raise InputError(str(error)) from error

    async def _reply(self, request: Request) -> Message:
        reply = (await self._model.ask(replace(request, max_tokens=None))).message
        reply.calls = reply.calls[: request.max_tool_calls]
        return reply

"""A sandbox that is looked at only when an agent first uses it.

The episodes of a group then make their first model calls together, so the engine samples them in one batch.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from lorimer.sandbox.protocol import CommandResult, HarnessProcess, Sandbox


class LookedAtOnFirstUse:
    """Wraps a sandbox, and awaits `look` once, before anything can change its files."""

    def __init__(self, sandbox: Sandbox, look: Callable[[], Awaitable[None]]) -> None:
        self._sandbox = sandbox
        self._look = look
        self._lock = asyncio.Lock()
        self._has_looked = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sandbox, name)

    async def look_once(self) -> None:
        async with self._lock:
            if not self._has_looked:
                await self._look()
                self._has_looked = True

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        await self.look_once()
        return await self._sandbox.run(command, timeout, output_bytes)

    async def host(self, guest: HarnessProcess) -> CommandResult:
        await self.look_once()
        return await self._sandbox.host(guest)

    async def run_oracle(self) -> CommandResult:
        await self.look_once()
        return await self._sandbox.run_oracle()

"""This module notices a vLLM that has hung. Its process then still runs, and its /health still answers.

The time that a reply takes says little, because a good one can take a quarter of an hour. So this watches
vLLM's count of its engine's steps, each of which gives a token to every running request.
"""

import asyncio
import re
import time
from collections.abc import Callable

import aiohttp

from lorimer.core.errors import InfrastructureError

# On several GPUs, vLLM itself allows one step as long (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS).
MAX_STEP_SECONDS = 300.0
_POLLS_PER_LIMIT = 10
_STEP_COUNT = re.compile(r"^vllm:iteration_tokens_total_count\b.*", re.MULTILINE)


async def raise_on_hang(session: aiohttp.ClientSession, url: str, has_requests: Callable[[], bool]) -> None:
    """Raise once the vLLM at this URL has had requests for a long time, without taking a step."""
    poll_seconds = MAX_STEP_SECONDS / _POLLS_PER_LIMIT
    last_counts = None
    last_progress = time.monotonic()
    while time.monotonic() - last_progress < MAX_STEP_SECONDS:
        await asyncio.sleep(poll_seconds)
        if not has_requests():
            last_progress = time.monotonic()
            continue

        try:
            counts = await _fetch_step_counts(session, url, poll_seconds)
        except (aiohttp.ClientError, TimeoutError):
            continue
        # With --disable-log-stats there are no counts, so only a vLLM that does not answer is noticed.
        if not counts or counts != last_counts:
            last_progress = time.monotonic()
        last_counts = counts

    raise InfrastructureError(
        f"vLLM has hung: it has had requests for {MAX_STEP_SECONDS:.0f} seconds, and has sampled no token"
    )


async def _fetch_step_counts(session: aiohttp.ClientSession, url: str, seconds: float) -> list[str]:
    async with session.get(f"{url}/metrics", timeout=aiohttp.ClientTimeout(total=seconds)) as response:
        return _STEP_COUNT.findall(await response.text())

"""Noticing a vLLM that has hung. tests/vllm/test_hang.py freezes a real one."""

import asyncio
import itertools

import aiohttp
import pytest
from aiohttp import test_utils, web

from lorimer.core.errors import InfrastructureError
from lorimer.inference.server import vllm_hangs

LIMIT_SECONDS = 0.5
COUNT = 'vllm:iteration_tokens_total_count{{engine="0",model_name="policy"}} {}.0\n'


def watch(monkeypatch, answers, has_requests):
    """Return once the watcher has looked 30 times. It gives up on a hung vLLM after 10."""
    monkeypatch.setattr(vllm_hangs, "MAX_STEP_SECONDS", LIMIT_SECONDS)
    looks = itertools.count()

    class Survived(Exception):
        pass

    def look():
        if next(looks) == 30:
            raise Survived
        return has_requests

    async def report_metrics(request):
        return web.Response(text=next(answers))

    async def run():
        app = web.Application()
        app.router.add_get("/metrics", report_metrics)
        async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as session:
            with pytest.raises(Survived):
                await vllm_hangs.raise_on_hang(session, f"http://127.0.0.1:{server.port}", look)

    asyncio.run(run())


def test_a_count_that_stands_still_beside_requests_is_a_hang(monkeypatch):
    with pytest.raises(InfrastructureError, match="vLLM has hung"):
        watch(monkeypatch, itertools.repeat(COUNT.format(7)), has_requests=True)


@pytest.mark.parametrize(
    ("answers", "has_requests"),
    [
        (map(COUNT.format, itertools.count()), True),
        (itertools.repeat(COUNT.format(7)), False),
        (itertools.repeat("process_cpu_seconds_total 1.0\n"), True),
    ],
    ids=["a long reply", "idle", "without statistics"],
)
def test_what_is_no_hang(monkeypatch, answers, has_requests):
    watch(monkeypatch, answers, has_requests)

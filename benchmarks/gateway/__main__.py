"""Run every gateway against one stand-in engine, and end with one line of JSON."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack

from benchmarks.gateway import latency, load
from benchmarks.gateway.ours import lorimer
from benchmarks.gateway.server import HOME, Failure, Server, serving
from benchmarks.gateway.theirs import PEERS


async def _compare(engine: Server) -> dict[str, object]:
    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(start(engine)) for start in PEERS]
        ours = await stack.enter_async_context(lorimer(engine))
        added = await latency.added_seconds(engine, ours, peers)
    ours_s = added.pop(ours.title)
    peer, peer_s = min(added.items(), key=lambda item: item[1])
    figures = {"ours_s": round(ours_s, 6), "peer_s": round(peer_s, 6), "speedup": round(peer_s / ours_s, 2)}
    return {"name": "gateway", "peer": peer, **figures}


async def _run() -> None:
    load.allow_open_files()
    command = [sys.executable, "-m", "benchmarks.gateway.engine"]
    async with serving("engine", lambda port: [*command, port]) as engine:
        result = await _compare(engine)
        # A new process, whose heap has no room left over from the timed episodes.
        async with lorimer(engine) as ours:
            await load.run(ours)
    print(json.dumps(result))


def main() -> None:
    # Unwind as on Ctrl-C, so that no server is left running.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        asyncio.run(_run())
    except* Failure as failures:
        sys.exit(f"FAILED: {failures.exceptions[0]}. The servers' logs are in {HOME}.")


if __name__ == "__main__":
    main()

import subprocess
import sys

import pytest

# Python drops an exception that is raised inside a finalizer.
STOPPED_IN_A_FINALIZER = """
import asyncio, signal, uvloop
from lorimer.core.signals import stop_on_sigterm

class Connection:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

async def serve():
    try:
        Connection()
        await asyncio.sleep(5)
    finally:
        await asyncio.sleep(0)
        print("cleaned up")

signal.signal(signal.SIGINT, signal.{on_sigint})
stop_on_sigterm()
try:
    {loop}.run(serve())
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("on_sigint", ["default_int_handler", "SIG_IGN"], ids=["terminal", "background"])
def test_sigterm_stops_a_server_wherever_it_lands(loop, on_sigint):
    program = STOPPED_IN_A_FINALIZER.format(loop=loop, on_sigint=on_sigint)
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ended.stdout.splitlines() == ["cleaned up", "stopped"]

"""A run's own model servers, as processes on this machine."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lorimer.core.errors import InfrastructureError, InputError

_LOG_LINES = 20
_SECONDS_TO_STOP = 30
_ANNOUNCEMENT = re.compile(r"^serving .* at (http://\S+)\n", re.MULTILINE)


class _Replica:
    """One `lorimer engine`. It leads a process group, which holds vLLM and its workers too."""

    def __init__(self, arguments: list[str], variables: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "lorimer", "engine", "--port=0", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                start_new_session=True,  # Ctrl-C is for the run, which then stops its servers
            )

    def wait_for_address(self) -> str:
        while True:
            announced = _ANNOUNCEMENT.search(self._log.read_text(errors="replace"))
            if announced:
                return announced[1]
            code = self.process.poll()
            if code is not None:
                failure = InputError if code == InputError.exit_code else InfrastructureError
                raise failure(self.why_it_stopped())
            time.sleep(0.1)

    def why_it_stopped(self) -> str:
        with self._log.open(errors="replace") as log:
            last_lines = "".join(deque(log, _LOG_LINES))
        return f"the model server stopped (exit code {self.process.returncode})\n{last_lines}".rstrip()


@contextmanager
def run_local_servers(
    arguments: list[str], replica_variables: list[dict[str, str]], warn: Callable[[str], None]
) -> Iterator[str]:
    """Yields the servers' addresses once they answer. If this process is killed, their lease ends them.

    Their logs are deleted afterwards, so `warn` is given the end of the log of each one that has failed.
    """
    replicas: list[_Replica] = []
    with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
        try:
            for number, variables in enumerate(replica_variables):
                log = Path(folder, f"{number}.log")
                replicas.append(_Replica(arguments, variables, log))
            addresses = [replica.wait_for_address() for replica in replicas]
            try:
                yield ",".join(addresses)
            finally:
                for replica in replicas:
                    if replica.process.poll():
                        warn(replica.why_it_stopped())
        finally:
            _stop([replica.process for replica in replicas])


def _stop(processes: "list[subprocess.Popen[bytes]]") -> None:
    """Asks all to stop at once, and then kills what is left of their groups, which would hold the GPUs."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    try:
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:  # also after a second Ctrl-C
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

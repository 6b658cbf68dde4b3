"""This module starts a run's own model servers as processes on this machine."""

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

_LOG_TAIL_LINES = 20
_STOP_TIMEOUT_SECONDS = 30
_ANNOUNCEMENT = re.compile(r"^serving .* at (http://\S+)\n", re.MULTILINE)


class _ReplicaProcess:
    """This is one `lorimer engine`. It leads a process group, which holds vLLM and its workers too."""

    def __init__(self, arguments: list[str], variables: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "lorimer", "engine", "--port=0", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                start_new_session=True,  # Ctrl-C is for the run, which then stops its servers.
            )

    def wait_for_address(self) -> str:
        """Return the URL that the server prints once it is ready, or raise if it exits first."""
        while True:
            announcement = _ANNOUNCEMENT.search(self._log.read_text(errors="replace"))
            if announcement:
                return announcement[1]
            exit_code = self.process.poll()
            if exit_code is not None:
                error_type = InputError if exit_code == InputError.exit_code else InfrastructureError
                raise error_type(self.describe_exit())
            time.sleep(0.1)

    def describe_exit(self) -> str:
        with self._log.open(errors="replace") as log:
            last_lines = "".join(deque(log, _LOG_TAIL_LINES))
        return f"the model server stopped (exit code {self.process.returncode})\n{last_lines}".rstrip()


@contextmanager
def run_local_servers(
    arguments: list[str], replica_variables: list[dict[str, str]], warn: Callable[[str], None]
) -> Iterator[str]:
    """Start one server for each set of environment variables, and yield their URLs once they are ready.

    If this process is killed, the servers stop when their lease expires. Their logs are deleted at the end of
    the block, so `warn` is given the last lines of each server that has failed.
    """
    replicas: list[_ReplicaProcess] = []
    with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
        try:
            for number, variables in enumerate(replica_variables):
                log = Path(folder, f"{number}.log")
                replicas.append(_ReplicaProcess(arguments, variables, log))
            addresses = [replica.wait_for_address() for replica in replicas]
            try:
                yield ",".join(addresses)
            finally:
                for replica in replicas:
                    if replica.process.poll():
                        warn(replica.describe_exit())
        finally:
            _stop_processes([replica.process for replica in replicas])


def _stop_processes(processes: "list[subprocess.Popen[bytes]]") -> None:
    """Ask all the servers to stop, and then kill what is left of their groups, which would hold the GPUs."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    try:
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:  # This must also run after a second Ctrl-C.
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

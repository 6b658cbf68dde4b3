"""This module starts one machine's ranks with torchrun, and lets each rank join the others.

torchrun hands its standard streams down to the ranks, and they are used as follows:

- Standard input is a socket. Ranks write their reports to it, and exit when its other end closes. So they
  never outlive the process that started them, even if that is killed with SIGKILL.
- Standard output is the starter's standard error. A rank prints everything there.
- Standard error is a log file, which keeps torchrun's own tracebacks from the user.
"""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.training.distributed.reports import Report

if TYPE_CHECKING:
    from lorimer.training.distributed.ranks import Ranks

_RENDEZVOUS_FILE_VARIABLE = "LORIMER_RENDEZVOUS_FILE"
# Another pod may still be fetching the model.
_RENDEZVOUS_SECONDS = 3600
# torchrun kills its ranks 30 s after it has asked them to stop.
_STOP_SECONDS = 40
_MAX_REPORT_BYTES = 1 << 17
_STDIN, _STDOUT, _STDERR = range(3)
# torchrun's summary of a failure has this for each rank that had exited.
_EXITED_RANK = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")


@dataclass(frozen=True)
class Node:
    """A Node is one of several machines that train together. They meet at a port of the first."""

    index: int
    count: int
    first_address: str
    port: int = 29500


class Torchrun:
    """A Torchrun is a running torchrun process. `run_torchrun` starts one."""

    def __init__(self, process: "subprocess.Popen[bytes]", connection: socket.socket, log: Path) -> None:
        self.process = process
        self._connection = connection
        # select() fails on a descriptor of 1024 or more, and a process with many episodes has that many open.
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._log = log
        self._has_reported_exit = False

    def read_reports(self, timeout: float) -> list[Report]:
        """Return the ranks' new reports, followed by one of the kind "exit" when torchrun has exited."""
        if self._has_reported_exit:
            time.sleep(timeout)
            return []

        # Asking first means that all the ranks' last reports come before the exit.
        has_exited = self.process.poll() is not None
        reports = []
        while self._poller.poll(timeout * 1000):
            data = self._connection.recv(_MAX_REPORT_BYTES)
            if not data:  # torchrun and all its ranks have closed the socket
                self.process.wait()
                has_exited = True
                break
            reports.append(Report.model_validate_json(data))
            timeout = 0
        if has_exited:
            reports.append(self._describe_exit())
            self._has_reported_exit = True
        return reports

    def _describe_exit(self) -> Report:
        log = self._log.read_text(errors="replace")
        exits = [(int(rank), int(exit_code)) for rank, exit_code in _EXITED_RANK.findall(log)]
        if not exits:
            last_line = log.strip().rpartition("\n")[2]
            return Report(kind="exit", text=f"exit code {self.process.returncode} {last_line}".strip())

        # The summary ends with the rank that failed first, though one that was killed is a likelier cause.
        killed = [(rank, exit_code) for rank, exit_code in exits if exit_code == -signal.SIGKILL]
        rank, exit_code = (killed or exits)[-1]
        return Report(kind="exit", text=f"exit code {exit_code}", rank=rank, exit_code=exit_code)


@contextmanager
def run_torchrun(
    module: str, rank_count: int, variables: Mapping[str, str], node: Node | None = None
) -> Iterator[Torchrun]:
    """Run a module as this machine's ranks, with these environment variables. Leaving the block stops them.

    Without a `node`, these are all the ranks. They then meet in files, and listen only on loopback.
    """
    with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}"]
        command += ["--max-restarts=0", f"--log-dir={folder}"]
        environment = {**os.environ, **variables, "PYTHON_EXEC": sys.executable}
        if node:
            command += _list_options_for_node(node)
        else:
            command += ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
            command += [f"--rdzv-endpoint={folder}/torchrun", "--local-addr=127.0.0.1"]
            # torchrun would otherwise serve a TCPStore to its ranks, on every network interface.
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            environment[_RENDEZVOUS_FILE_VARIABLE] = f"{folder}/ranks"
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo")

        log = Path(folder, "torchrun.log")
        # This kind of socket keeps each message whole, although all the ranks write to it.
        connection, ranks_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with connection:
            with ranks_end, log.open("wb") as log_file:
                process = subprocess.Popen(
                    [*command, "--module", module],
                    stdin=ranks_end.fileno(),
                    stdout=_STDERR,
                    stderr=log_file,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the stage, which then stops the ranks
                )
            try:
                yield Torchrun(process, connection, log)
            finally:
                connection.close()
                _stop(process)


def _list_options_for_node(node: Node) -> list[str]:
    is_ipv6 = ":" in node.first_address
    host = f"[{node.first_address}]" if is_ipv6 else node.first_address
    return [
        f"--nnodes={node.count}",
        f"--node-rank={node.index}",
        "--rdzv-backend=static",
        f"--rdzv-endpoint={host}:{node.port}",
        f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}",
    ]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:  # also after a second Ctrl-C
        process.kill()
        process.wait()


class RankConnection:
    """A RankConnection is a rank's end of the socket. Create it first, so that the rank can be stopped."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self._socket = socket.socket(fileno=os.dup(_STDIN))
        os.dup2(_STDOUT, _STDERR)
        self._watcher = threading.Thread(target=self._exit_when_closed, daemon=True)
        self._watcher.start()

    def send(self, report: Report) -> None:
        with suppress(ConnectionError):  # the other end has closed, so this rank is about to exit
            self._socket.send(report.redacted().model_dump_json().encode())

    def wait_until_stopped(self) -> None:
        """Never return. A rank that has finished calls this, so that any exit of torchrun is a failure."""
        self._watcher.join()

    def _exit_when_closed(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)  # nothing is ever sent this way
        os._exit(0)


def join_ranks() -> "Ranks":
    """Meet the other ranks that torchrun has started, on this machine and on any others."""
    import torch.distributed as dist

    from lorimer.training.distributed.ranks import Ranks

    size = int(os.environ["WORLD_SIZE"])
    rendezvous_file = os.environ.get(_RENDEZVOUS_FILE_VARIABLE)
    rendezvous: object
    if rendezvous_file:
        rendezvous = dist.FileStore(rendezvous_file, size)  # type: ignore[attr-defined]
    else:
        timeout = timedelta(seconds=_RENDEZVOUS_SECONDS)
        torchruns_store, _, _ = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
        rendezvous = dist.PrefixStore("lorimer", torchruns_store)  # type: ignore[attr-defined]
    return Ranks(int(os.environ["RANK"]), size, rendezvous, int(os.environ["LOCAL_RANK"]))

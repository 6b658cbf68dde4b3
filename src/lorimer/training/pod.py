"""One of the trainer's pods: `python -m lorimer.training.pod BRIEF HOST PORT TOKEN`, in an Indexed Job.

It calls its stage, and passes orders and news between that and its own ranks.
"""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from io import BufferedReader

from lorimer.core.errors import LorimerError
from lorimer.core.mounts import load_mounted_variables
from lorimer.core.records import Record
from lorimer.core.redaction import redact
from lorimer.pipeline.devices import threads_for
from lorimer.training.brief import Brief
from lorimer.training.processes import Place, Processes

_PROBE_SECONDS = 10


class Call(Record):
    token: str
    pod: str
    address: str
    index: int


def keep_alive(line: socket.socket) -> socket.socket:
    """A node that dies closes nothing."""
    line.settimeout(None)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        line.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
    return line


def main() -> int:
    load_mounted_variables()
    brief, (host, port, token) = Brief.model_validate_json(sys.argv[1]), sys.argv[2:]
    index = int(os.environ["JOB_COMPLETION_INDEX"])
    call = Call(token=token, pod=os.environ["LORIMER_POD"], address=os.environ["LORIMER_POD_IP"], index=index)
    try:
        with keep_alive(socket.create_connection((host, int(port)), 60)) as line:
            line.sendall(call.model_dump_json().encode() + b"\n")
            if not (answer := (reader := line.makefile("rb")).readline()):
                return 0
            each = brief.settings.ranks_per_pod
            place = Place.model_validate_json(answer).model_copy(update={"rank": index * each})
            with Processes(brief.fetched(), place, threads_for(each)) as ranks:
                threading.Thread(target=_pass_on_orders, args=[reader, ranks], daemon=True).start()
                while True:
                    line.sendall(json.dumps(ranks.news.get()).encode() + b"\n")
    except (LorimerError, OSError) as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _pass_on_orders(reader: BufferedReader, ranks: Processes) -> None:
    with suppress(OSError):
        for order in reader:
            ranks.tell(order)
    os._exit(0)  # the ranks end with their input


if __name__ == "__main__":
    sys.exit(main())

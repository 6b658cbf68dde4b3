"""A trainer's ranks on this machine, as processes."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue

from lorimer.core.records import Record
from lorimer.training.brief import Brief
from lorimer.training.crew import News


class Place(Record):
    """Ranks meet at the first one's `port`, or without one in the file `address`."""

    address: str
    port: int | None = None
    rank: int = 0


class Processes:
    """`place` is that of the first of them. Leaving the block kills them all."""

    def __init__(self, brief: Brief, place: Place, variables: Mapping[str, str]) -> None:
        self.news: SimpleQueue[News] = SimpleQueue()
        self.ranks: dict[int, subprocess.Popen[bytes]] = {}
        for rank in range(place.rank, place.rank + brief.settings.ranks_per_pod):
            arguments = [brief.model_dump_json(), place.model_copy(update={"rank": rank}).model_dump_json()]
            self.ranks[rank] = subprocess.Popen(
                [sys.executable, "-m", "lorimer.training.rank", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | dict(variables),
                start_new_session=True,  # Ctrl-C is for the stage, which then stops them
            )
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.ranks.values():
            process.kill()
            with suppress(BrokenPipeError):
                assert process.stdin
                process.stdin.close()
            process.wait()

    def tell(self, line: bytes) -> None:
        with suppress(BrokenPipeError):  # the news will say why
            orders = self.ranks[0].stdin
            assert orders
            orders.write(line)
            orders.flush()

    def _listen(self, rank: int) -> None:
        process = self.ranks[rank]
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self.news.put((rank, json.loads(line)))
        self.news.put((rank, {"code": process.wait()}))

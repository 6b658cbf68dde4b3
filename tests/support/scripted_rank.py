"""Under torchrun, this module is a rank without a model, which does what $SCRIPT says."""

import os
import time

from lorimer.core.errors import Damaged
from lorimer.pipeline.launch import rank_main
from lorimer.training.distributed.reports import Report
from lorimer.training.distributed.torchrun import join_ranks


def follow_script(connection):
    ranks = join_ranks()
    ranks.barrier()
    connection.send(Report(kind="say", text=f"{ranks.rank} {os.getpid()}"))
    ranks.barrier()
    if ranks.rank == 1 and os.environ["SCRIPT"] == "damage":
        raise Damaged("/run/state", f"it holds {os.environ['SOME_API_KEY']}")
    if ranks.rank == 1 and os.environ["SCRIPT"] == "crash":
        raise ZeroDivisionError(os.environ["SOME_API_KEY"])
    while True:
        ranks.barrier()
        time.sleep(0.05)


if __name__ == "__main__":
    os.environ[rank_main.ARGUMENTS_VARIABLE] = "{}"
    rank_main._train = follow_script
    rank_main.main()

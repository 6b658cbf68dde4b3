"""One rank's process: `python -m lorimer.training.rank BRIEF PLACE`.

The first rank reads orders from standard input, a line of JSON each, and passes them to the others.
It answers on standard output, where any rank also says why it failed. All end when their input does.
"""

import json
import os
import sys
import threading
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

from lorimer.core.errors import LorimerError, first_line
from lorimer.core.records import StepMetrics
from lorimer.core.scratch import use_scratch_folder
from lorimer.training.brief import Brief
from lorimer.training.processes import Place

# Another pod may still be fetching the model.
_MEETING_PATIENCE = timedelta(hours=1)


def _serve(brief: Brief, place: Place, orders: "SimpleQueue[bytes]", answer: Any) -> None:
    import torch.distributed as dist

    from lorimer.training.distributed.ranks import Ranks
    from lorimer.training.worker import Worker

    size, is_first = brief.settings.ranks, place.rank == 0
    if place.port:
        store = dist.TCPStore(place.address, place.port, size, is_first, _MEETING_PATIENCE)  # type: ignore[attr-defined]
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(place.address, size)  # type: ignore[attr-defined, assignment]
    ranks = Ranks(place.rank, size, store, place.rank % brief.settings.ranks_per_pod)
    worker, name = Worker(brief, ranks), ""
    while name != "close":
        name, arguments = json.loads(ranks.from_first(orders.get() if is_first else b""))
        result = getattr(worker, name)(*arguments)
        ranks.barrier()
        if is_first:
            answer({"update": result.model_dump()} if isinstance(result, StepMetrics) else {"result": result})


def main() -> None:
    use_scratch_folder()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print there
    orders: SimpleQueue[bytes] = SimpleQueue()

    def answer(words: dict[str, Any]) -> None:
        print(json.dumps(words), file=answers, flush=True)

    def listen() -> None:
        for line in os.fdopen(os.dup(sys.stdin.fileno()), "rb"):
            orders.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        _serve(Brief.model_validate_json(sys.argv[1]), Place.model_validate_json(sys.argv[2]), orders, answer)
    except (LorimerError, OSError) as error:
        answer({"error": str(error), "kind": type(error).__name__})
        sys.exit(1)
    except Exception as error:
        answer({"error": f"{type(error).__name__}: {first_line(error)}"})
        raise


if __name__ == "__main__":
    main()

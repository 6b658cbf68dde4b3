"""The trainer's pods, as an Indexed Job. Each calls its stage, and ends when that line does."""

import json
import secrets
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from queue import SimpleQueue

from lorimer.cluster.gang import JobPods, run_job
from lorimer.cluster.images import name_gpu_image
from lorimer.cluster.jobs import Job
from lorimer.cluster.stage_pod import POD_FIELDS, StagePod
from lorimer.config.whole import Config
from lorimer.core.errors import InfrastructureError
from lorimer.training.brief import Brief
from lorimer.training.crew import Crew, News
from lorimer.training.pod import Call, keep_alive
from lorimer.training.processes import Place

_MEETING_PORT = 29500
_CALL_SECONDS, _HELLO_SECONDS = 300, 10


class _Lines:
    """One from each pod, in the order of their ranks."""

    def __init__(self, lines: list[tuple[socket.socket, BufferedReader]], ranks_per_pod: int) -> None:
        self.news: SimpleQueue[News] = SimpleQueue()
        self._first = lines[0][0]
        for at, (_, reader) in enumerate(lines):
            threading.Thread(target=self._listen, args=[at * ranks_per_pod, reader], daemon=True).start()

    def tell(self, line: bytes) -> None:
        with suppress(OSError):  # the news will say why
            self._first.sendall(line)

    def _listen(self, rank: int, reader: BufferedReader) -> None:
        with suppress(OSError, ValueError):
            for line in reader:
                self.news.put(tuple(json.loads(line)))
        self.news.put((rank, {"error": "its pod was lost"}))


@contextmanager
def trainer_job(
    site: StagePod,
    brief: Brief,
    memory_mb: int,
    labels: Mapping[str, str],
    config: Config,
    say: Callable[[str], None],
    check: Callable[[], None],
) -> Iterator[Crew]:
    train, token = config.train, secrets.token_hex(24)
    family = socket.AF_INET6 if ":" in site.address else socket.AF_INET
    with ExitStack() as stack:
        door = stack.enter_context(socket.create_server((site.address, 0), family=family, backlog=1024))
        container = {
            "image": name_gpu_image(site.image) if train.gpus else site.image,
            "command": ["python", "-m", "lorimer.training.pod"],
            "args": [brief.model_dump_json(), site.address, str(door.getsockname()[1]), token],
            "env": [
                {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in POD_FIELDS.items()
            ],
        }
        name, role = f"lorimer-trainer-{uuid.uuid4().hex[:12]}", config.cluster.role("trainer")
        job = Job(
            name,
            "trainer",
            "the trainer",
            _remedy(config),
            train.pods,
            train.gpus,
            memory_mb,
            container,
            role,
        )
        say(f"starting the trainer {name}")
        pods = stack.enter_context(run_job(site, job, labels, config.pending_timeouts, say))
        calls = _answered(door, token, pods, stack)
        place = Place(address=calls[0][0].address, port=_MEETING_PORT)
        for _, line, _ in calls:
            line.sendall(place.model_dump_json().encode() + b"\n")

        def check_all() -> None:
            check()
            pods.check()

        yield Crew(_Lines([(line, reader) for _, line, reader in calls], train.ranks_per_pod), check_all)


def _answered(
    door: socket.socket, token: str, pods: JobPods, stack: ExitStack
) -> list[tuple[Call, socket.socket, BufferedReader]]:
    """Pods that gave their node back may have called too."""
    calls: list[tuple[Call, socket.socket, BufferedReader]] = []
    door.settimeout(1)
    for _ in range(_CALL_SECONDS + len(pods.states)):
        pods.check()
        with suppress(OSError, ValueError):
            line = stack.enter_context(door.accept()[0])
            stack.callback(_hang_up, line)
            line.settimeout(_HELLO_SECONDS)
            call = Call.model_validate_json((reader := line.makefile("rb")).readline(4096))
            if secrets.compare_digest(call.token.encode(), token.encode()) and call.pod in pods.states:
                calls.append((call, keep_alive(line), reader))
        if len(calls) == len(pods.states):
            return sorted(calls, key=lambda one: one[0].index)
    raise InfrastructureError("the trainer's pods run but cannot reach their stage; check NetworkPolicies")


def _hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _remedy(config: Config) -> str:
    remedy, train = "lower train.pods, train.gpus or cluster.roles.trainer.memory", config.train
    if config.engine.gpus and not train.takes_turns:
        return (
            "rollout and train run at the same time, "
            f"so set train.max_staleness={train.steps - 1} to take turns, {remedy}"
        )
    return remedy

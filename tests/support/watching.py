"""A run that a test writes episode by episode, through the real journals and ledger, and its live page."""

import asyncio
import random
import threading
from contextlib import closing, contextmanager, suppress
from queue import Queue

from lorimer.api.servers.listening import bind_socket, serve_application
from lorimer.config.whole import Config
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode, LostEpisode
from lorimer.core.records.steps import StepMetrics
from lorimer.core.records.texts import Evidence, TranscriptMessage
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.rollout.episode import Assignment
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.batches.index import BatchIndex
from lorimer.store.documents import save
from lorimer.store.ledger import JOURNAL
from lorimer.store.locations import open_store
from lorimer.watch.reading.follower import Follower
from lorimer.watch.reading.index import Index
from lorimer.watch.reading.watched_store import open_watched_store
from lorimer.watch.server import create_application, follow

HARNESS = "S0T0O0C0W0"
OTHER_HARNESS = "S1T0O1C1W0"
GROUPS_PER_STEP = 2

_random = random.Random(0)


def make_episode(task, reward, reply="ls", result="a.txt", harness=HARNESS, problem="", **fields):
    return Episode(
        task=task,
        harness=harness,
        reward=reward,
        ending=fields.pop("ending", "caught" if problem else "finished"),
        seconds=1 + _random.random(),
        calls=[ModelCall(parent=None, added_token_ids=[1, 2], completion_token_ids=[3], logprobs=[-0.5])],
        transcript=[
            TranscriptMessage(role="user", text=f"Solve {task}."),
            TranscriptMessage(role="assistant", text=reply, call=0),
            TranscriptMessage(role="tool", text=result),
        ],
        evidence=Evidence(problem=problem, output="1 test ran"),
        **fields,
    )


class ScriptedRun:
    """It stores things in the order in which the stages do."""

    def __init__(self, location, model="scripted", steps=3):
        config = Config(model=model, rounds=1, train={"steps": steps, "tasks_per_step": GROUPS_PER_STEP})
        file = outputs.RunFile(
            id="scripted",
            config=config,
            model_fingerprint="",
            model_revision=None,
            tasks_fingerprint="",
            harnesses=resolve_harnesses(config.harness, config.seed, []),
        )
        self.store = open_store(str(location))
        save(self.store, outputs.RUN_FILE, file)
        self.run = Run(self.store)
        self.units = {unit.key: unit for unit in self.run.graph.units}
        self._journaled = {}
        self._steps = 0

    def reach(self, key):
        """Finish every stage before this one, and begin it."""
        for unit in self.units.values():
            if unit.key == key:
                self.run.ledger.begin(unit)
                return unit
            self.run.ledger.run_once(unit, lambda: None)
        raise KeyError(key)

    def start_training(self):
        self.reach("round-1/rollout")
        self.run.ledger.begin(self.units["round-1/train"])
        return self

    def play(self, episode, slot=0, stage="round-1/rollout"):
        assignment = Assignment(episode.task, None, episode.harness, 0, _random.getrandbits(32))
        entry = self.run.open_journal(self.units[stage], slot).write(assignment, episode)
        self._journaled.setdefault((stage, slot), BatchIndex(groups=[[]])).groups[0].append(entry)

    def drop(self, task, error, slot=0, stage="round-1/rollout"):
        lost = LostEpisode(task=task, harness=HARNESS, error=error)
        assignment = Assignment(task, None, HARNESS, 0, _random.getrandbits(32))
        self.run.open_journal(self.units[stage], slot).record_dropped(assignment, lost)
        self._journaled.setdefault((stage, slot), BatchIndex(groups=[[]])).lost.append(lost)

    def store_batch(self):
        self._steps += 1
        batch = BatchIndex.merge(list(self._journaled.values())).model_copy(update={"seconds": 12.5})
        self.run.save_batch(self.run.batch_key(1, self._steps), batch)

    def clear_journals(self):
        for stage, slot in self._journaled:
            self.store.remove(f"{stage}/{JOURNAL}/{slot}")
        self._journaled = {}

    def take_step(self, *groups, **metrics):
        """Play these groups, and train on them and on whatever has been played before."""
        for slot, group in enumerate(groups, self._steps * GROUPS_PER_STEP):
            for episode in group:
                self.play(episode, slot)
        self.store_batch()
        self.clear_journals()
        update = StepMetrics(**{"loss": 0.25, "entropy": 1.5, "seconds": 4.5, "tokens_computed": 9} | metrics)
        self.run.save(f"round-1/train/{outputs.update_name(self._steps)}", update)

    def finish_stage(self, stage):
        """Store what has been played as an evaluation's batch, or as the probes' scores."""
        batch = BatchIndex.merge(list(self._journaled.values()))
        if stage == "prepare/probes":
            self.run.save(
                f"{stage}/{outputs.SCORES}", BatchScores.concatenate([BatchScores.from_batch(batch)])
            )
        else:
            self.run.save_batch(f"{stage}/{outputs.EPISODES}", batch)
        self.run.ledger.finish(self.units[stage])
        self._journaled = {}


@contextmanager
def open_follower(location, folder):
    folder.mkdir()
    with closing(Index(folder)) as index:
        yield Follower(open_watched_store(str(location)), index)


@contextmanager
def serve_in_thread(location, folder, port=0):
    """Yield the page's URL. Unlike the command, this costs no start of Python."""
    started = Queue()

    async def serve(follower):
        async with serve_application(create_application(follower), bind_socket("127.0.0.1", port)) as url:
            following = asyncio.ensure_future(follow(follower))
            started.put((f"{url}/", asyncio.get_running_loop(), following))
            with suppress(asyncio.CancelledError):
                await following

    with open_follower(location, folder) as follower:
        thread = threading.Thread(target=lambda: asyncio.run(serve(follower)))
        thread.start()
        url, loop, following = started.get(timeout=60)
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(following.cancel)
            thread.join()

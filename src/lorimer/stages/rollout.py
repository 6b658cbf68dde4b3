"""The rollout stage: batches of scored episodes, each from one version of the weights.

Workers share each batch's groups. The first also keeps the model server, tells the others when it
has the right weights, and joins their parts. It does the retrying for all, since it alone can replace
the server.
"""

import uuid
from functools import partial
from typing import TYPE_CHECKING

from lorimer.curriculum.pass_rates import after_training, measure
from lorimer.errors import InputError, LorimerError
from lorimer.records import Batch, Document
from lorimer.redaction import redact
from lorimer.stages import outputs
from lorimer.stages.assignments import step_groups
from lorimer.stages.peers import Peers, live_key, process_name
from lorimer.stages.run import Run
from lorimer.stages.train import weights_after
from lorimer.stages.workbench import Workbench
from lorimer.store.documents import find

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


class Cue(Document):
    """Without a `url`, each worker loads the weights itself."""

    id: str
    batch: int
    weights: str
    url: str | None


class Complaint(Document):
    text: str


def rollout(bench: Workbench, number: int, worker: int = 1) -> None:
    """On its own, beside a train stage that hands it weights through the store."""
    if not bench.run.ledger.is_done(bench.run.graph.step("rollout", number)):
        (_lead if worker == 1 else partial(_follow, worker=worker))(bench, number)


def first_batch(bench: Workbench, number: int) -> None:
    """A trainer that started first could take the only GPU, and wait for ever for a batch."""
    run, train = bench.run, bench.config.train
    takes_turns = train.max_staleness >= train.steps - 1
    has_ended = partial(run.ledger.is_done, run.graph.step("rollout", number))
    Peers(run, number).wait("rollout", has_ended if takes_turns else lambda: run.batch_count(number) > 0)


def _lead(bench: Workbench, number: int) -> None:
    from lorimer.rollout.samplers import Served

    run, peers, workers = bench.run, Peers(bench.run, number), bench.config.cluster.workers
    run.ledger.begin(run.graph.step("rollout", number))
    run.store.remove(live_key(number, "cue"))  # that of a first worker which was killed
    try:
        for at in range(run.batch_count(number) + 1, bench.config.train.steps + 1):
            version = max(at - 1 - bench.config.train.max_staleness, 0)
            key = weights_after(bench, number, version)
            if version:
                peers.wait("train", partial(_has_weights, bench, number, key))
            sampler = bench.sampler(key)
            url = sampler.endpoint.url if isinstance(sampler, Served) else None
            run.save(live_key(number, "cue"), cue := Cue(id=uuid.uuid4().hex, batch=at, weights=key, url=url))
            parts = [play_share(bench, number, at, sampler, 1, workers)]
            keys = {worker: _part_key(number, at, worker, workers) for worker in range(2, workers + 1)}
            for worker, part in keys.items():
                peers.wait(process_name("rollout", worker), partial(_has_part, run, number, cue, part))
                parts.append(run.load(part, Batch))
            run.save_batch(run.batch_key(number, at), Batch.joined(parts))
            for part in keys.values():
                run.store.remove(part)
    finally:
        run.store.remove(live_key(number, "cue"))
    bench.release_server()
    finish_rollout(bench, number)


def _follow(bench: Workbench, number: int, worker: int) -> None:
    from lorimer.rollout.samplers import Served
    from lorimer.stages.serving import endpoint_at

    run, workers = bench.run, bench.config.cluster.workers
    cues: list[Cue] = []

    def has_work_or_is_over() -> bool:
        if cue := find(run.store, live_key(number, "cue"), Cue):
            part = _part_key(number, cue.batch, worker, workers)
            # In this order, because a part is removed after its batch is stored.
            if not any(
                map(run.store.exists, (live_key(number, cue.id), part, run.batch_key(number, cue.batch)))
            ):
                cues.append(cue)
        return bool(cues) or run.ledger.is_done(run.graph.step("rollout", number))

    while True:
        Peers(run, number).wait("rollout", has_work_or_is_over)
        if not cues:
            return
        cue = cues.pop()
        try:
            sampler = (
                Served(endpoint_at(run, cue.url), bench.tokenizer) if cue.url else bench.sampler(cue.weights)
            )
            part = play_share(bench, number, cue.batch, sampler, worker, workers)
        except InputError:
            raise
        except LorimerError as error:
            bench.progress.warn(f"batch {cue.batch} failed here, so the first worker must ask again: {error}")
            run.save(live_key(number, cue.id), Complaint(text=redact(f"worker {worker}: {error}")))
        else:
            run.save(_part_key(number, cue.batch, worker, workers), part)


def _has_part(run: Run, number: int, cue: Cue, part: str) -> bool:
    if complaint := find(run.store, live_key(number, cue.id), Complaint):
        raise LorimerError(complaint.text)
    return run.store.exists(part)


def _has_weights(bench: Workbench, number: int, key: str) -> bool:
    return bench.run.store.exists(key) and bench.run.ledger.has_begun(bench.run.graph.step("train", number))


def _part_key(number: int, at: int, worker: int, workers: int) -> str:
    return live_key(number, f"batch-{at}-part-{worker}-of-{workers}")


def play_share(
    bench: Workbench, number: int, at: int, sampler: "Sampler", worker: int = 1, workers: int = 1
) -> Batch:
    groups = step_groups(bench.run, number, at)
    groups = groups[len(groups) * (worker - 1) // workers : len(groups) * worker // workers]
    label = f"round {number}, step {at}/{bench.config.train.steps}: rollout"
    with bench.progress.phase(label, "rollout", sum(map(len, groups))) as advance:
        batch = bench.rollouts(sampler).play(groups, advance)
    if batch.dropped:
        bench.progress.warn(f"{label}: {batch.loss_notice}")
    return batch


def finish_rollout(bench: Workbench, number: int) -> None:
    """Training episodes refresh the pass rates at no cost."""
    run, step = bench.run, bench.run.graph.step("rollout", number)
    batches = [measure(sheet.episodes) for sheet in run.sheets(number)]
    rates = after_training(run.synthesized(number).pass_rates, batches, run.config.curriculum.half_life_steps)
    run.save(step / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
    run.ledger.finish(step)

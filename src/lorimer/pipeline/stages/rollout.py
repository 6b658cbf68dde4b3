"""The rollout stage: a round's batches of scored episodes, sampled from model servers.

Workers share the groups. The first also keeps the servers and tells the others where they are. It does
the retrying for all, since it alone can replace the servers.
"""

import uuid
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, LorimerError, UpstreamStageError
from lorimer.curriculum.pass_rates import after_training, measure
from lorimer.pipeline import weight_sync as handover
from lorimer.pipeline.peers import Peers, live_key
from lorimer.pipeline.workbench import Workbench
from lorimer.runs import outputs

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def rollout(bench: Workbench, number: int, worker: int = 1) -> None:
    """Beside a train stage, which sends the servers new weights."""
    if bench.run.ledger.is_done(bench.run.graph.step("rollout", number)):
        return
    if worker > 1:
        _follow(bench, number, worker)
        return
    lead(bench, number, bench.config.cluster.workers)
    bench.release_server()
    finish_rollout(bench, number)


def lead(bench: Workbench, number: int, workers: int) -> None:
    run = bench.run
    run.ledger.begin(run.graph.step("rollout", number))
    run.store.remove(live_key(number, "cue"))  # that of a first worker which was killed
    if run.batch_count(number) == run.last_step(number):
        return
    try:
        sampler = bench.served(handover.first_weights(bench, number))
        cue = handover.Cue(id=uuid.uuid4().hex, url=sampler.endpoint.url, mark=sampler.endpoint.mark)
        run.save(live_key(number, "cue"), cue)
        play_share(bench, number, cue, sampler, 1, workers)
    finally:
        run.store.remove(live_key(number, "cue"))
    Peers(run, number).wait("train", lambda: not run.store.exists(live_key(number, handover.SENDING)))


def _follow(bench: Workbench, number: int, worker: int) -> None:
    from lorimer.pipeline.serving import endpoint_at
    from lorimer.rollout.samplers import RemoteSampler

    run, heeded = bench.run, list[handover.Cue | None]([None])
    is_over = partial(run.ledger.is_done, run.graph.step("rollout", number))
    while True:
        Peers(run, number).wait(
            "rollout", lambda: handover.current_cue(run, number) not in heeded or is_over()
        )
        if is_over():
            return
        if (cue := handover.current_cue(run, number)) is None:
            continue
        heeded.append(cue)
        try:
            sampler = RemoteSampler(replace(endpoint_at(run, cue.url), mark=cue.mark), bench.tokenizer)
            play_share(bench, number, cue, sampler, worker, bench.config.cluster.workers)
        except (InputError, UpstreamStageError):
            raise
        except LorimerError as error:
            bench.progress.warn(f"rollouts failed here, so the first worker must ask again: {error}")
            handover.complain(run, number, cue, f"worker {worker}: {error}")


def play_share(
    bench: Workbench, number: int, cue: handover.Cue, sampler: "Sampler", worker: int, workers: int
) -> None:
    from lorimer.pipeline.stream import Stream

    stream = Stream(bench, number, cue, worker, workers)
    episodes = len(stream.slots) * bench.config.train.group_size
    with bench.progress.phase(f"round {number}: rollouts", "rollout", episodes) as advance:
        bench.rollouts(sampler).run_with_collector(stream.play, advance)


def finish_rollout(bench: Workbench, number: int) -> None:
    """Training episodes refresh the pass rates at no cost."""
    run, step = bench.run, bench.run.graph.step("rollout", number)
    batches = [measure(sheet.episodes) for sheet in run.sheets(number)]
    rates = after_training(run.synthesized(number).pass_rates, batches, run.config.curriculum.half_life_steps)
    run.save(step / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
    run.ledger.finish(step)

"""The rollout stage: a round's batches of scored episodes, sampled from model servers.

Workers share the groups. The first also keeps the servers and tells the others where they are. It does
the retrying for all, since it alone can replace the servers.
"""

import uuid
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, LorimerError, UpstreamStageError
from lorimer.curriculum.pass_rates import decay_pass_rates, measure_pass_rates
from lorimer.pipeline.context.model_servers import ModelServers
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.runs import outputs

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def rollout(context: RunContext, number: int, worker: int = 1) -> None:
    """Beside a train stage, which sends the servers new weights."""
    if context.run.ledger.is_done(context.run.graph.step("rollout", number)):
        return
    if worker > 1:
        _follow(context, number, worker)
        return
    lead(context, number, context.config.cluster.workers)
    context.engine.release()
    finish_rollout(context, number)


def lead(context: RunContext, number: int, workers: int) -> None:
    run = context.run
    run.ledger.begin(run.graph.step("rollout", number))
    run.store.remove(live_key(number, "cue"))  # that of a first worker which was killed
    if run.batch_count(number) == run.last_step(number):
        return
    try:
        assert isinstance(context.engine, ModelServers)
        sampler = context.engine.sampler_for(weight_sync.initial_weights(context, number))
        cue = weight_sync.ServerAnnouncement(
            id=uuid.uuid4().hex, url=sampler.endpoint.url, mark=sampler.endpoint.mark
        )
        run.save(live_key(number, "cue"), cue)
        play_share(context, number, cue, sampler, 1, workers)
    finally:
        run.store.remove(live_key(number, "cue"))
    Peers(run, number).wait("train", lambda: not run.store.exists(live_key(number, weight_sync.SENDING)))


def _follow(context: RunContext, number: int, worker: int) -> None:
    from lorimer.pipeline.context.model_servers import resolve_endpoint
    from lorimer.rollout.samplers import RemoteSampler

    run, heeded = context.run, list[weight_sync.ServerAnnouncement | None]([None])
    is_over = partial(run.ledger.is_done, run.graph.step("rollout", number))
    while True:
        Peers(run, number).wait(
            "rollout", lambda: weight_sync.find_announcement(run, number) not in heeded or is_over()
        )
        if is_over():
            return
        if (cue := weight_sync.find_announcement(run, number)) is None:
            continue
        heeded.append(cue)
        try:
            sampler = RemoteSampler(
                replace(resolve_endpoint(run, cue.url), mark=cue.mark), context.checkpoints.tokenizer
            )
            play_share(context, number, cue, sampler, worker, context.config.cluster.workers)
        except (InputError, UpstreamStageError):
            raise
        except LorimerError as error:
            context.progress.warn(f"rollouts failed here, so the first worker must ask again: {error}")
            weight_sync.report_server_failure(run, number, cue, f"worker {worker}: {error}")


def play_share(
    context: RunContext,
    number: int,
    cue: weight_sync.ServerAnnouncement,
    sampler: "Sampler",
    worker: int,
    workers: int,
) -> None:
    from lorimer.pipeline.loop.rollout_loop import Stream

    stream = Stream(context, number, cue, worker, workers)
    episodes = len(stream.slots) * context.config.train.group_size
    with context.progress.phase(f"round {number}: rollouts", "rollout", episodes) as advance:
        context.rollouts(sampler).run_with_collector(stream.play, advance)


def finish_rollout(context: RunContext, number: int) -> None:
    """Training episodes refresh the pass rates at no cost."""
    run, step = context.run, context.run.graph.step("rollout", number)
    batches = [measure_pass_rates(sheet.episodes) for sheet in run.load_round_scores(number)]
    rates = decay_pass_rates(
        run.load_synthesis(number).pass_rates, batches, run.config.curriculum.half_life_steps
    )
    run.save(step / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
    run.ledger.finish(step)

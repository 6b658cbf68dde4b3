"""The rollout stage samples a round's batches from model servers, while a train stage learns from them.

Several workers can share the groups. The first worker also owns the servers and tells the others where they
are. It does the retrying for all of them, because only it can replace the servers.
"""

import uuid
from dataclasses import replace

from lorimer.core.errors import InputError, LorimerError, UpstreamStageError
from lorimer.curriculum.pass_rates import decay_pass_rates, measure_pass_rates
from lorimer.pipeline.context.model_servers import ModelServers, resolve_endpoint
from lorimer.pipeline.context.own_servers import release_waiting_servers
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.loop.weight_feed import SyncedWeights
from lorimer.runs import outputs
from lorimer.store.ledger import GROUPS


def rollout(context: RunContext, round_number: int, worker: int = 1) -> None:
    """Do one worker's part of a round's rollouts, as a process of its own."""
    if context.run.ledger.is_done(context.run.graph.unit("rollout", round_number)):
        return
    if worker > 1:
        _follow_first_worker(context, round_number, worker)
        return

    lead_rollouts(context, round_number, context.config.cluster.workers)
    if context.config.train.trains_after_rollouts:  # the trainer asks for the GPUs once this stage is done
        context.engine.release()
        release_waiting_servers(context.run)
    finish_rollout(context, round_number)


def lead_rollouts(context: RunContext, round_number: int, workers: int) -> None:
    """As the first worker, prepare and announce the servers, and store the round's batches."""
    from lorimer.pipeline.loop.rollout_loop import RolloutLoop
    from lorimer.pipeline.loop.weight_checker import record_initial_scores

    run = context.run
    announcement_key = live_key(round_number, weight_sync.ANNOUNCEMENT)
    run.ledger.begin(run.graph.unit("rollout", round_number))
    run.store.remove(announcement_key)  # a first worker that was killed has left its own
    if run.batch_count(round_number) == run.last_step(round_number):
        return

    assert isinstance(context.engine, ModelServers)  # both drivers see to that
    try:
        sampler = context.engine.sampler_for(weight_sync.initial_weights(context, round_number))
        endpoint = sampler.endpoint
        servers = weight_sync.ServerAnnouncement(id=uuid.uuid4().hex, url=endpoint.url, mark=endpoint.mark)
        record_initial_scores(context, round_number, servers, endpoint.key)
        run.save(announcement_key, servers)

        loop = RolloutLoop(context, round_number, SyncedWeights(run, round_number, servers), 1, workers)
        loop.make_batches(sampler, f"round {round_number}: rollouts", context.config.train.steps)
    finally:
        run.store.remove(announcement_key)

    # The servers must outlive a weight sync that has already begun.
    sending_key = live_key(round_number, weight_sync.SENDING)
    Peers(run, round_number).wait("train", lambda: not run.store.exists(sending_key))
    if weight_sync.find_server_failure(run, round_number, servers):
        context.engine.release()  # that sync failed, so the next stage must not use them


def finish_rollout(context: RunContext, round_number: int) -> None:
    """Update the tasks' pass rates from the training episodes, which costs nothing, and end the stage."""
    run = context.run
    unit = run.graph.unit("rollout", round_number)
    before = run.load_synthesis(round_number).pass_rates
    by_step = [measure_pass_rates(scores.episodes) for scores in run.load_round_scores(round_number)]
    rates = decay_pass_rates(before, by_step, run.config.curriculum.half_life_steps)

    run.store.remove(unit / GROUPS)  # a limit may have left groups that are in no batch
    run.save(unit / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
    run.ledger.finish(unit)


def _follow_first_worker(context: RunContext, round_number: int, worker: int) -> None:
    """Run this worker's groups on each set of servers that the first worker announces."""
    run = context.run
    used: list[weight_sync.ServerAnnouncement] = []

    def is_over() -> bool:
        return run.ledger.is_done(run.graph.unit("rollout", round_number))

    def find_new_servers() -> weight_sync.ServerAnnouncement | None:
        servers = weight_sync.find_announcement(run, round_number)
        return None if servers in used else servers

    while True:
        Peers(run, round_number).wait("rollout", lambda: find_new_servers() is not None or is_over())
        if is_over():
            return
        servers = find_new_servers()
        if servers is None:
            continue

        used.append(servers)
        try:
            _contribute_groups(context, round_number, worker, servers)
        except (InputError, UpstreamStageError):
            raise
        except LorimerError as error:
            context.progress.warn(f"rollouts failed here, so the first worker must ask again: {error}")
            weight_sync.report_server_failure(run, round_number, servers, f"worker {worker}: {error}")


def _contribute_groups(
    context: RunContext, round_number: int, worker: int, servers: weight_sync.ServerAnnouncement
) -> None:
    from lorimer.pipeline.loop.rollout_loop import RolloutLoop
    from lorimer.rollout.samplers import RemoteSampler

    run = context.run
    endpoint = replace(resolve_endpoint(run, servers.url), mark=servers.mark)
    weights = SyncedWeights(run, round_number, servers)
    RolloutLoop(context, round_number, weights, worker, context.config.cluster.workers).contribute_groups(
        RemoteSampler(endpoint, context.checkpoints.tokenizer),
        f"round {round_number}: rollouts",
        should_stop=lambda: weight_sync.find_announcement(run, round_number) != servers,
    )

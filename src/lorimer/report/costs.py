"""This module works out where a run's time and tokens went."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorimer.core.records.calls import ModelUsage
from lorimer.core.wording import format_count
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.report.rounds import RoundSummary
from lorimer.reward.judge.meter import load_judge_usage
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists


@dataclass(frozen=True)
class Cost:
    """A cost is the time and the tokens that one kind of work took."""

    work: str
    seconds: float
    episodes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    trained_tokens: int = 0

    @property
    def is_notable(self) -> bool:
        """A stage that had nothing to do still takes a moment, which is not worth a row."""
        return self.seconds >= 1 or any((self.episodes, self.input_tokens, self.trained_tokens))


def sum_batch_costs(work: str, batches: Sequence[BatchScores]) -> Cost:
    total = BatchScores.concatenate(batches)
    return Cost(
        work,
        total.seconds,
        episodes=len(total.episodes),
        input_tokens=sum(episode.input_tokens for episode in total.episodes),
        output_tokens=sum(episode.output_tokens for episode in total.episodes),
    )


def list_run_costs(
    run: Run, rounds: Sequence[RoundSummary], evaluations: Sequence[BatchScores]
) -> list[Cost]:
    """Return the cost of each kind of work that was done, in the order of the pipeline."""
    costs = [
        Cost("checking tasks", run.ledger.seconds(run.graph.tasks)),
        *_list_warm_start_costs(run),
        *_list_curriculum_costs(run, rounds),
        *_list_training_costs(run, rounds),
        sum_batch_costs("evaluation", evaluations),
    ]
    return [cost for cost in costs if cost.is_notable] + list_judge_costs(run.store)


def list_judge_costs(store: Store) -> list[Cost]:
    """Return the judge's tokens, if there is a judge. Its time is part of the episodes' time."""
    usage = load_judge_usage(store)
    if not usage.calls:
        return []
    price = f", {usage.cost:,.2f} at its prices" if usage.cost else ""
    work = f"the judge ({format_count(usage.calls, 'call')}{price})"
    return [Cost(work, 0, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)]


def _list_warm_start_costs(run: Run) -> list[Cost]:
    unit = run.graph.warm_start
    if not (unit and run.ledger.is_done(unit)):
        return []
    demonstrations = len(run.load_scores(unit / outputs.DEMONSTRATIONS).episodes)
    trained_tokens = sum(update.tokens_computed for update in run.load_step_metrics(unit))
    return [Cost("warm start", run.ledger.seconds(unit), demonstrations, trained_tokens=trained_tokens)]


def _list_curriculum_costs(run: Run, rounds: Sequence[RoundSummary]) -> list[Cost]:
    planning_units = [run.graph.unit("curriculum", summary.number) for summary in rounds]
    synthesis_units = [run.graph.unit("synthesis", summary.number) for summary in rounds]
    first_probes = _load_probe_scores(run, run.graph.probes / outputs.SCORES)
    later_probes = [_load_probe_scores(run, unit / outputs.SCORES) for unit in synthesis_units]

    # The synthesis stage also probes its new tasks, and that time is counted with the probes.
    synthesis_seconds = sum(run.ledger.seconds(unit) for unit in synthesis_units)
    rewriting_seconds = max(synthesis_seconds - sum(probes.seconds for probes in later_probes), 0)
    writer = sum((summary.pool.spending for summary in rounds), ModelUsage())
    return [
        sum_batch_costs("probing pass rates", [first_probes, *later_probes]),
        Cost("planning", sum(run.ledger.seconds(unit) for unit in planning_units)),
        Cost(
            "rewriting and the gate",
            rewriting_seconds,
            input_tokens=writer.input_tokens,
            output_tokens=writer.output_tokens,
        ),
    ]


def _load_probe_scores(run: Run, key: str) -> BatchScores:
    return load_if_exists(run.store, key, BatchScores) or BatchScores(episodes=[])


def _list_training_costs(run: Run, rounds: Sequence[RoundSummary]) -> list[Cost]:
    updates = [
        update
        for summary in rounds
        for update in run.load_step_metrics(run.graph.unit("train", summary.number))
    ]
    return [
        sum_batch_costs("rollouts", [batch for summary in rounds for batch in summary.batches]),
        Cost(
            "updates",
            sum(update.seconds for update in updates),
            trained_tokens=sum(update.tokens_computed for update in updates),
        ),
        Cost("sending weights", sum(update.sending_seconds for update in updates)),
    ]

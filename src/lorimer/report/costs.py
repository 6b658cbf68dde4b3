"""Where a run's time and tokens went."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lorimer.core.records import ModelUsage
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.report.rounds import Round
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists


@dataclass(frozen=True)
class Cost:
    work: str
    seconds: float
    episodes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    trained_tokens: int = 0


def cost_of(work: str, sheets: Iterable[BatchScores]) -> Cost:
    whole = BatchScores.concatenate(list(sheets))
    played = whole.episodes
    tokens = sum(one.input_tokens for one in played), sum(one.output_tokens for one in played)
    return Cost(work, whole.seconds, len(played), *tokens)


def costs_of(run: Run, rounds: Sequence[Round], held_out: Iterable[BatchScores]) -> list[Cost]:
    graph, seconds = run.graph, run.ledger.seconds
    costs = [Cost("checking tasks", seconds(graph.tasks))]
    if (step := graph.warm_start) and run.ledger.is_done(step):
        trained = sum(update.tokens_computed for update in run.updates(step))
        shown = len(run.load_scores(step / outputs.DEMONSTRATIONS).episodes)
        costs.append(Cost("warm start", seconds(step), shown, trained_tokens=trained))
    writing = [graph.step("synthesis", one.number) for one in rounds]
    first, *later = (
        load_if_exists(run.store, step / outputs.SCORES, BatchScores) or BatchScores(episodes=[])
        for step in (graph.probes, *writing)
    )
    written = sum((one.pool.spending for one in rounds), ModelUsage())
    rewriting = sum(map(seconds, writing)) - sum(sheet.seconds for sheet in later)
    updates = [update for one in rounds for update in run.updates(graph.step("train", one.number))]
    costs += [
        cost_of("probing pass rates", [first, *later]),
        Cost("planning", sum(seconds(graph.step("curriculum", one.number)) for one in rounds)),
        Cost("rewriting and the gate", max(rewriting, 0), 0, written.input_tokens, written.output_tokens),
        cost_of("rollouts", (sheet for one in rounds for sheet in one.sheets)),
        Cost(
            "updates",
            sum(one.seconds for one in updates),
            trained_tokens=sum(one.tokens_computed for one in updates),
        ),
        Cost("sending weights", sum(one.sending_seconds for one in updates)),
        cost_of("evaluation", held_out),
    ]
    return [cost for cost in costs if cost.seconds]

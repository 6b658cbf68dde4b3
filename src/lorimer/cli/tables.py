"""This module prints scores: a run's results, one model's analysis, and a comparison of models."""

import shlex
from collections.abc import Iterator, Sequence

from lorimer.core.terminal import escape_unprintable, print_table
from lorimer.core.wording import format_count
from lorimer.evaluation.analysis import Analysis, EpisodeStatistics
from lorimer.evaluation.comparison import ALL_HARNESSES, Comparison
from lorimer.evaluation.effects import Effect
from lorimer.evaluation.formatting import (
    describe_paired_test,
    describe_reliability,
    format_change,
    format_mean,
    format_rate,
)
from lorimer.evaluation.similarity import Similarity
from lorimer.harness.whitebox.space import parse_levels
from lorimer.report.results import HeldOutResults, PassCount, summarize_results
from lorimer.reward.judge.meter import load_judge_usage
from lorimer.runs import outputs
from lorimer.runs.run import Run, configured_tracking_uri


def print_run_results(run: Run) -> None:
    """Print the pass rates so far and, once the run is published, where its products are."""
    results = summarize_results(run.load_scored_checkpoints())
    if results:
        _print_pass_rates(results)
    judge_usage = load_judge_usage(run.store)
    if judge_usage.calls:
        print(f"\nThe judge took {judge_usage.summary()}")
    if not run.ledger.is_done(run.graph.publish):
        return

    print(f"\nReport  {run.store.locate(outputs.REPORT)}")
    if run.file.goal == "train":
        print(f"Model   {run.store.locate(outputs.MODEL)}")
    if run.file.goal == "synthesize":
        print(f"Tasks   {run.store.locate(outputs.NEW_TASKS)}")
    if run.tracking_uri and not configured_tracking_uri(run.config):
        print(f"MLflow  mlflow ui --backend-store-uri {shlex.quote(run.tracking_uri)}")


def _print_pass_rates(results: HeldOutResults) -> None:
    rows = []
    for checkpoint in results.checkpoints:
        rows.append([checkpoint, *(_format_pass_count(group.scores[checkpoint]) for group in results.groups)])
    if results.last.startswith("round"):
        gains = [format_change(group.test.change if group.test else None) for group in results.groups]
        rows.append([f"RL's gain over {results.start}", *gains])

    print("\nPassed on held-out tasks, with 95% intervals\n")
    print_table(["checkpoint", *(group.title for group in results.groups)], rows)


def _format_pass_count(count: PassCount) -> str:
    dropped = f", {count.dropped} dropped" if count.dropped else ""
    caught = f", {count.caught} caught" if count.caught else ""
    return f"{count.passed}/{count.episodes}  {format_rate(count.rate)}{dropped}{caught}"


def print_analysis(analysis: Analysis, similarity: Similarity | None) -> None:
    """Print a row for each harness, what stands out among them, and the effects of the factors."""
    print(f"\n{format_count(analysis.tasks, 'task')}. Brackets are 95% intervals, with tasks as the unit.\n")
    _print_harness_table(analysis)

    findings = [*_list_findings(analysis), *(_list_nearest_harnesses(similarity) if similarity else ())]
    if findings:
        print()
    for finding in findings:
        print(escape_unprintable(finding))

    _print_effects(analysis.effects)


def _print_harness_table(analysis: Analysis) -> None:
    k = analysis.k
    rate_titles = ["pass@1", f"pass@{k}", f"pass^{k}"] if k > 1 else ["pass@1"]
    rows = [
        [statistics.harness, "yes" if statistics.seen else "no", *_format_statistics(statistics, k)]
        for statistics in analysis.harnesses
    ]
    if len(rows) > 1:
        rows.append(["mean", "", *_format_statistics(analysis.mean, k)])
    print_table(["harness", "seen", "passed", "dropped", *rate_titles, "turns", "tokens in", "out"], rows)


def _format_statistics(statistics: EpisodeStatistics, k: int) -> list[str]:
    rates = [statistics.pass_at_1]
    if k > 1:
        rates += [statistics.pass_at_k, statistics.pass_all_k]
    means = [statistics.turns, statistics.input_tokens, statistics.output_tokens]
    return [
        f"{statistics.passed}/{statistics.episodes}",
        str(statistics.dropped),
        *map(format_rate, rates),
        *map(format_mean, means),
    ]


def _list_findings(analysis: Analysis) -> Iterator[str]:
    overall = analysis.mean
    if overall.caught:
        yield f"Caught with an unearned reward, and scored 0: {format_count(overall.caught, 'episode')}"
    if overall.truncated_rate:
        yield f"Truncated: {overall.truncated_rate:.1%} of replies; episode.reply_tokens sets their limit"
    if analysis.worst:
        yield f"Worst harness: {analysis.worst.harness}, {format_rate(analysis.worst.pass_at_1)}"
    if analysis.gap:
        yield f"Seen less unseen: {format_change(analysis.gap)}"


def _list_nearest_harnesses(similarity: Similarity) -> Iterator[str]:
    black_boxes = [point for point in similarity.places if point.nearest and not parse_levels(point.harness)]
    for point in black_boxes:
        nearest = ", ".join(f"{other.harness} ({other.distance * 100:.0f})" for other in point.nearest)
        yield f"Nearest to {point.harness}, in points: {nearest}"
    if black_boxes:
        yield describe_reliability(similarity)


def _print_effects(effects: Sequence[Effect]) -> None:
    rows = [
        [effect.factor, f"{effect.level} {effect.about}", effect.against, format_change(effect.change)]
        for effect in effects
        if effect.change
    ]
    if rows:
        print()
        print_table(["factor", "level", "in place of", "effect on pass@1"], rows)

    inseparable = [effect.level for effect in effects if not effect.change]
    if inseparable:
        print(f"\nThese tasks and harnesses cannot separate the effect of {', '.join(inseparable)}.")


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Print a table for each candidate, which is called B, against the baseline, which is called A."""
    for candidate in dict.fromkeys(comparison.candidate for comparison in comparisons):
        rows = [comparison for comparison in comparisons if comparison.candidate == candidate]
        overall = next(row for row in rows if row.harnesses == ALL_HARNESSES)

        print(escape_unprintable(f"A is {overall.baseline}"))
        print(escape_unprintable(f"B is {candidate}"), end="\n\n")
        header = ["under", "tasks", "dropped", "A", "B", "B - A", "adjusted p", "B is"]
        print_table(header, [_format_comparison(row) for row in rows])
        print(f"\n{describe_paired_test(overall, 'B')}\n")


def _format_comparison(row: Comparison) -> list[object]:
    return [
        row.harnesses,
        row.tasks,
        row.dropped,
        f"{row.before:.0%}",
        f"{row.after:.0%}",
        format_change(row.change),
        f"{row.p:.2g}",
        "within noise" if row.verdict == "noise" else row.verdict,
    ]

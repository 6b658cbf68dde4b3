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
    format_score,
    format_value,
)
from lorimer.evaluation.paired import PairedTest, PartChange
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, Measure
from lorimer.evaluation.similarity import Similarity
from lorimer.harness.whitebox.space import parse_levels
from lorimer.report.results import HeldOutResults, PassCount, summarize_results
from lorimer.reward.judge.meter import load_judge_usage
from lorimer.runs import outputs
from lorimer.runs.run import Run, configured_tracking_uri


def print_run_results(run: Run) -> None:
    """Print the scores so far and, once the run is published, where its products are."""
    results = summarize_results(run.load_scored_checkpoints())
    if results:
        _print_held_out_scores(results)
        _print_held_out_parts(results)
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


def _print_held_out_scores(results: HeldOutResults) -> None:
    rows = []
    for checkpoint in results.checkpoints:
        counts = [group.scores[checkpoint] for group in results.groups]
        rows.append([checkpoint, *(_format_count(count, results.measure) for count in counts)])
    if results.last.startswith("round"):
        gains = [_format_gain(group.test, results.measure) for group in results.groups]
        rows.append([f"RL's gain over {results.start}", *gains])

    title = "Passed" if results.measure == PASS_RATE else "Mean reward"
    print(f"\n{title} on held-out tasks, with 95% intervals\n")
    print_table(["checkpoint", *(group.title for group in results.groups)], rows)


def _print_held_out_parts(results: HeldOutResults) -> None:
    """Print each part of the reward before RL and now, under each group of harnesses."""
    rows = []
    for name in results.part_names:
        for checkpoint in dict.fromkeys([results.start, results.last]):
            means = [group.scores[checkpoint].parts.get(name) for group in results.groups]
            title = name if checkpoint == results.start else ""
            rows.append([title, checkpoint, *(format_score(mean, MEAN_REWARD) for mean in means)])
        if results.last.startswith("round"):
            changes = [group.test.parts.get(name) if group.test else None for group in results.groups]
            rows.append(["", "RL's gain", *(_format_gain(change, MEAN_REWARD) for change in changes)])
    if rows:
        print()
        print_table(["part of the reward", "checkpoint", *(group.title for group in results.groups)], rows)


def _format_gain(comparison: PairedTest | PartChange | None, measure: Measure) -> str:
    return format_change(comparison.change if comparison else None, measure)


def _format_count(count: PassCount, measure: Measure) -> str:
    dropped = f", {count.dropped} dropped" if count.dropped else ""
    caught = f", {count.caught} caught" if count.caught else ""
    if measure == PASS_RATE:
        return f"{count.passed}/{count.episodes}  {format_rate(count.rate)}{dropped}{caught}"
    episodes = format_count(count.episodes, "episode")
    return f"{format_score(count.reward, measure)}, {episodes}{dropped}{caught}"


def print_analysis(analysis: Analysis, similarity: Similarity | None) -> None:
    """Print a row for each harness, what stands out among them, and the effects of the factors."""
    print(f"\n{format_count(analysis.tasks, 'task')}. Brackets are 95% intervals, with tasks as the unit.\n")
    _print_harness_table(analysis)
    _print_parts_by_harness(analysis)

    findings = list(_list_findings(analysis))
    if similarity:
        findings += _list_nearest_harnesses(similarity, analysis.measure)
    if findings:
        print()
    for finding in findings:
        print(escape_unprintable(finding))

    _print_effects(analysis.effects, analysis.measure)


def _print_harness_table(analysis: Analysis) -> None:
    overall = _format_statistics(analysis.mean, analysis)
    rows = [
        [own.harness, "yes" if own.seen else "no", *_format_statistics(own, analysis).values()]
        for own in analysis.harnesses
    ]
    if len(rows) > 1:
        rows.append(["mean", "", *overall.values()])
    print_table(["harness", "seen", *overall], rows)


def _format_statistics(statistics: EpisodeStatistics, analysis: Analysis) -> dict[str, str]:
    """Return a row's cells by the titles of their columns."""
    cells = {}
    if analysis.has_passes:
        cells["passed"] = f"{statistics.passed}/{statistics.episodes}"
    else:
        cells["episodes"] = str(statistics.episodes)
    cells["dropped"] = str(statistics.dropped)

    if analysis.measure != PASS_RATE:
        cells["mean reward"] = format_score(statistics.reward, analysis.measure)
    if analysis.has_passes:
        cells["pass@1"] = format_rate(statistics.pass_at_1)
    if analysis.has_passes and analysis.k > 1:
        cells[f"pass@{analysis.k}"] = format_rate(statistics.pass_at_k)
        cells[f"pass^{analysis.k}"] = format_rate(statistics.pass_all_k)

    cells["calls"] = format_mean(statistics.turns)
    cells["tokens in"] = format_mean(statistics.input_tokens)
    cells["out"] = format_mean(statistics.output_tokens)
    return cells


def _print_parts_by_harness(analysis: Analysis) -> None:
    """Print a row for each part of the reward and each harness."""
    by_title: dict[str, EpisodeStatistics] = {own.harness: own for own in analysis.harnesses}
    if len(by_title) > 1:
        by_title["mean"] = analysis.mean

    rows = []
    for name in analysis.mean.parts:
        for index, (title, statistics) in enumerate(by_title.items()):
            rows.append(["" if index else name, title, format_score(statistics.parts.get(name), MEAN_REWARD)])
    if rows:
        print()
        print_table(["part of the reward", "harness", "mean"], rows)


def _list_findings(analysis: Analysis) -> Iterator[str]:
    overall = analysis.mean
    if overall.caught:
        episodes = format_count(overall.caught, "episode")
        yield f"Caught with an unearned reward, and scored at most 0: {episodes}"
    if overall.truncated_rate:
        yield f"Truncated: {overall.truncated_rate:.1%} of replies; episode.reply_tokens sets their limit"
    if analysis.worst:
        score = format_score(analysis.worst.reward, analysis.measure)
        caveat = "an interval that allows for picking the lowest of several"
        yield f"Worst harness: {analysis.worst.harness}, {score}, {caveat}"
    if analysis.seen_to_unseen:
        yield f"From seen to unseen harnesses: {format_change(analysis.seen_to_unseen, analysis.measure)}"


def _list_nearest_harnesses(similarity: Similarity, measure: Measure) -> Iterator[str]:
    def format_distance(distance: float) -> str:
        return f"{distance * 100:.0f}" if measure == PASS_RATE else format_value(distance, measure)

    unit = "points" if measure == PASS_RATE else measure
    black_boxes = [point for point in similarity.places if point.nearest and not parse_levels(point.harness)]
    for point in black_boxes:
        nearest = ", ".join(f"{other.harness} ({format_distance(other.distance)})" for other in point.nearest)
        yield f"Nearest to {point.harness}, in {unit}: {nearest}"
    if black_boxes:
        yield describe_reliability(similarity)


def _print_effects(effects: Sequence[Effect], measure: Measure) -> None:
    rows = [
        [
            effect.factor,
            f"{effect.level} {effect.about}",
            effect.against,
            format_change(effect.change, measure),
        ]
        for effect in effects
        if effect.change
    ]
    if rows:
        print()
        subject = "pass@1" if measure == PASS_RATE else measure
        print_table(["factor", "level", "in place of", f"effect on {subject}"], rows)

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
        title = "under" if overall.measure == PASS_RATE else "mean reward under"
        header = [title, "tasks", "dropped", "A", "B", "B - A", "adjusted p", "B is"]
        print_table(header, [_format_comparison(row) for row in rows])
        if overall.parts:
            print()
            parts = [[name, *_format_sides(part, MEAN_REWARD)] for name, part in overall.parts.items()]
            print_table(["part of the reward", "A", "B", "B - A"], parts)
        print(f"\n{describe_paired_test(overall, 'B')}\n")


def _format_sides(comparison: PairedTest | PartChange, measure: Measure) -> list[str]:
    before = format_value(comparison.before, measure)
    after = format_value(comparison.after, measure)
    return [before, after, format_change(comparison.change, measure)]


def _format_comparison(row: Comparison) -> list[object]:
    return [
        row.harnesses,
        row.tasks,
        row.dropped,
        *_format_sides(row, row.measure),
        f"{row.p:.2g}",
        "within noise" if row.verdict == "noise" else row.verdict,
    ]

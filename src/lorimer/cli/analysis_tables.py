"""What `lorimer eval` prints."""

from lorimer.core.terminal import escape_unprintable, print_table
from lorimer.core.wording import format_count
from lorimer.evaluation.analysis import Analysis, EpisodeStatistics
from lorimer.evaluation.formatting import describe_reliability, format_change, format_mean, format_rate
from lorimer.evaluation.similarity import Similarity
from lorimer.harness.whitebox.space import parse_levels


def print_analysis(analysis: Analysis, alike: Similarity | None) -> None:
    k = analysis.k
    print(f"\n{format_count(analysis.tasks, 'task')}. Brackets are 95% intervals, with tasks as the unit.\n")
    header = [
        "harness",
        "seen",
        "passed",
        "dropped",
        "pass@1",
        *([f"pass@{k}", f"pass^{k}"] if k > 1 else []),
    ]
    table = [[one.harness, "yes" if one.seen else "no", *_cells(one, k)] for one in analysis.harnesses]
    table += [["mean", "", *_cells(analysis.mean, k)]] if len(table) > 1 else []
    print_table([*header, "turns", "tokens in", "out"], table)
    lines = []
    if analysis.mean.caught:
        lines.append(
            f"Caught with an unearned reward, and scored 0: {format_count(analysis.mean.caught, 'episode')}"
        )
    if analysis.mean.truncated_rate:
        lines.append(
            f"Truncated: {analysis.mean.truncated_rate:.1%} of replies; episode.reply_tokens sets their limit"
        )
    if worst := analysis.worst:
        lines.append(f"Worst harness: {worst.harness}, {format_rate(worst.pass_at_1)}")
    if analysis.gap:
        lines.append(f"Seen less unseen: {format_change(analysis.gap)}")
    for place in alike.places if alike else ():
        if place.nearest and not parse_levels(place.harness):
            nearest = ", ".join(f"{one.harness} ({one.distance * 100:.0f})" for one in place.nearest)
            lines.append(f"Nearest to {place.harness}, in points: {nearest}")
    if alike and any(line.startswith("Nearest") for line in lines):
        lines.append(describe_reliability(alike))
    if lines:
        print("\n".join(["", *map(escape_unprintable, lines)]))
    if effects := [one for one in analysis.effects if one.change]:
        print()
        print_table(
            ["factor", "level", "in place of", "effect on pass@1"],
            [
                [one.factor, f"{one.level} {one.about}", one.against, format_change(one.change)]
                for one in effects
            ],
        )
    if unknown := [one.level for one in analysis.effects if not one.change]:
        print(f"\nThese tasks and harnesses cannot separate the effect of {', '.join(unknown)}.")


def _cells(figures: EpisodeStatistics, k: int) -> list[object]:
    rates = [figures.pass_at_1, *([figures.pass_at_k, figures.pass_all_k] if k > 1 else [])]
    amounts = (figures.turns, figures.input_tokens, figures.output_tokens)
    return [
        f"{figures.passed}/{figures.episodes}",
        figures.dropped,
        *map(format_rate, rates),
        *map(format_mean, amounts),
    ]

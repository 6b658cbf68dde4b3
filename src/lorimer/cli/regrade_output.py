"""This module prints what `lorimer regrade` found, for a person or as JSON."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lorimer.api.regrade.changes import EpisodeChange, GroupChange, RegradeResult
from lorimer.core.terminal import escape_unprintable, print_table
from lorimer.core.wording import format_count, format_list

_MAX_REASON_CHARACTERS = 160
_MAX_UNREADABLE_REASONS = 5


def build_regrade_json(result: RegradeResult) -> dict[str, Any]:
    summary = [
        {
            "part": part,
            "episodes": totals.episodes,
            "raised": totals.raised,
            "lowered": totals.lowered,
            "mean_before": totals.mean_before,
            "mean_after": totals.mean_after,
        }
        for part, totals in result.totals.items()
        if totals.episodes
    ]
    return {
        "matching": result.matching_episodes,
        "chosen": result.chosen_episodes,
        "regraded": result.regraded_episodes,
        "summary": summary,
        "changed_episodes": [asdict(episode) for episode in result.episodes],
        "compared_groups": result.compared_groups,
        "changed_groups": [asdict(group) for group in result.groups],
        "unreadable": [{"reason": reason, "episodes": count} for reason, count in result.unreadable.items()],
        "failed": [{"id": episode, "reason": reason} for episode, reason in sorted(result.failed.items())],
        "stopped": result.stopped,
        "judge_usage": result.judge_usage.model_dump(),
    }


def print_regrade(result: RegradeResult, run: str, max_rows: int) -> None:
    """Print a summary, the largest changes, and then what could not be regraded."""
    if result.regraded_episodes:
        _print_summary(result)
    if result.episodes and max_rows:
        _print_episodes(result.episodes, max_rows)
        print(f"\nTo open an episode, run `lorimer watch {shlex.quote(run)}` and search for its id.")
    if result.groups and max_rows:
        _print_groups(result.groups, max_rows)

    for note in _list_notes(result):
        print()
        print(*map(escape_unprintable, note.splitlines()), sep="\n")


def _print_summary(result: RegradeResult) -> None:
    regraded = format_count(result.regraded_episodes, "episode")
    print(f"\nThe reward changes for {len(result.episodes):,} of {regraded}.")
    if result.compared_groups:
        counts = Counter(group.change for group in result.groups)
        kinds = format_list([f"{count:,} {change}" for change, count in counts.most_common()])
        compared = format_count(result.compared_groups, "group")
        print(f"The ranking changes in {len(result.groups):,} of {compared}{f': {kinds}' if kinds else ''}.")
    if result.chosen_episodes < result.matching_episodes:
        print(f"This is a sample of the {result.matching_episodes:,} episodes; --limit or --all takes more.")

    rows = []
    for part, totals in result.totals.items():
        if totals.episodes:
            counts_cells = [f"{count:,}" for count in (totals.episodes, totals.raised, totals.lowered)]
            rows.append([part, *counts_cells, f"{totals.mean_before:.3f}", f"{totals.mean_after:.3f}"])
    print()
    print_table(["", "episodes", "raised", "lowered", "mean reward before", "after"], rows)


def _print_episodes(episodes: Sequence[EpisodeChange], max_rows: int) -> None:
    """Print lines and not a table, because a narrow table would break the ids that are to be copied."""
    print(f"\nChanged episodes, largest change first{_describe_rest(len(episodes), max_rows)}\n")
    for episode in episodes[:max_rows]:
        rewards = f"{episode.before:.4g} → {episode.after:.4g} ({episode.change:+.4g})"
        print(escape_unprintable(f"{episode.id}  {rewards}  {episode.task} under {episode.harness}"))
        for detail in _list_details(episode):
            print(escape_unprintable(f"    {detail}"))


def _list_details(episode: EpisodeChange) -> Iterator[str]:
    parts = []
    for name, after in episode.parts_after.items():
        before = episode.parts_before.get(name, after)
        parts.append(f"{name} {after:.4g}" if before == after else f"{name} {before:.4g} → {after:.4g}")
    if parts:
        yield ", ".join(parts)
    for source, explanation in episode.explanations.items():
        yield f"{source}: {textwrap.shorten(explanation, _MAX_REASON_CHARACTERS, placeholder=' …')}"


def _print_groups(groups: Sequence[GroupChange], max_rows: int) -> None:
    print(f"\nGroups whose ranking changes{_describe_rest(len(groups), max_rows)}\n")
    rows = [
        [group.id, group.change, _format_rewards(group.before), _format_rewards(group.after)]
        for group in groups[:max_rows]
    ]
    print_table(["group", "ranking", "rewards before", "after"], rows)


def _format_rewards(rewards: Sequence[float]) -> str:
    return " ".join(f"{reward:.3g}" for reward in rewards)


def _describe_rest(count: int, max_rows: int) -> str:
    return f" ({max_rows:,} of {count:,}; --show or --json lists more)" if count > max_rows else ""


def _list_notes(result: RegradeResult) -> Iterator[str]:
    if result.judge_usage.calls:
        yield f"The judge took {result.judge_usage.summary()}."
    if result.unreadable:
        lines = [f"Not regraded: {format_count(result.unreadable.total(), 'episode')} could not be read."]
        for reason, count in result.unreadable.most_common(_MAX_UNREADABLE_REASONS):
            lines.append(f"    {count:,} because {reason}")
        yield "\n".join(lines)
    if result.failed:
        episode, reason = min(result.failed.items())
        failed = format_count(len(result.failed), "episode")
        yield f"Not regraded: the reward failed on {failed}. On {episode}, {reason}"
    if result.stopped:
        yield f"Regrading stopped early: {result.stopped}."

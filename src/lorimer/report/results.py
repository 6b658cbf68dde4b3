"""This module builds the before-and-after comparison that the terminal and the report both open with."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.intervals import Estimate, estimate_pass_rate
from lorimer.evaluation.paired import PairedModels, PairedTest, apply_holm_correction
from lorimer.evaluation.rewards import Measure, choose_measure, estimate_rewards
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import group_harnesses
from lorimer.harness.whitebox.space import parse_levels

_BLACK_BOX_HUES = ("box0", "box1", "box2", "box3")


@dataclass(frozen=True)
class PassCount:
    """A pass count sums up one checkpoint's episodes under one group of harnesses."""

    passed: int
    episodes: int
    dropped: int
    caught: int
    cut_off: int
    """The number of episodes in which a limit on tokens cut a reply short."""
    rate: Estimate | None
    reward: Estimate | None
    """The mean reward, which equals the pass rate if every reward is 0 or 1."""
    parts: dict[str, Estimate]
    """The mean of each part of the reward."""


@dataclass(frozen=True)
class HarnessGroup:
    """A harness group holds the results under the seen harnesses, the unseen ones, or one black box."""

    title: str
    hue: str
    """The class in the style sheet that gives the group its colour."""
    harnesses: list[str]
    is_seen: bool
    is_black_box: bool
    scores: dict[str, PassCount]
    """The pass count of each checkpoint."""
    test: PairedTest | None

    @property
    def name(self) -> str:
        return self.harnesses[0] if self.is_black_box else self.title


@dataclass(frozen=True)
class HeldOutResults:
    """Held-out results hold every checkpoint's pass counts, and the tests of `last` against `start`."""

    checkpoints: list[str]
    start: str
    """Once there has been RL, this is the last checkpoint before it."""
    last: str
    groups: list[HarnessGroup]
    overall_test: PairedTest | None
    """This test is over all harnesses together, like the verdict of `lorimer compare`."""
    measure: Measure
    """This says whether to show pass rates or mean rewards."""

    @property
    def part_names(self) -> list[str]:
        counts = (count for group in self.groups for count in group.scores.values())
        return list(dict.fromkeys(name for count in counts for name in count.parts))


def summarize_results(models: Mapping[str, ScoredCheckpoint]) -> HeldOutResults | None:
    """Sum up the scores of checkpoints, given in training order. Return None if there are none yet."""
    if not models:
        return None
    checkpoints = list(models)
    start = "warm-start" if "warm-start" in checkpoints[:-1] else checkpoints[0]
    last = checkpoints[-1]

    seen = models[last].seen
    all_harnesses = {harness for model in models.values() for harness in model.scores.harnesses}
    harnesses_by_title = group_harnesses(all_harnesses, seen)
    tests = {}
    overall_test = None
    if start != last:
        pair = PairedModels(models[start], models[last])
        tests = _test_each_group(pair, harnesses_by_title)
        overall_test = pair.test(all_harnesses)

    groups = []
    black_box_hues = cycle(_BLACK_BOX_HUES)
    for title, harnesses in harnesses_by_title.items():
        is_seen = harnesses[0] in seen
        is_black_box = not parse_levels(harnesses[0])
        white_box_hue = "seen" if is_seen else "unseen"
        scores = {name: count_passes(model.scores.for_harnesses(harnesses)) for name, model in models.items()}
        groups.append(
            HarnessGroup(
                title=title,
                hue=next(black_box_hues) if is_black_box else white_box_hue,
                harnesses=harnesses,
                is_seen=is_seen,
                is_black_box=is_black_box,
                scores=scores,
                test=tests.get(title),
            )
        )
    measure = choose_measure(episode for model in models.values() for episode in model.scores.episodes)
    return HeldOutResults(checkpoints, start, last, groups, overall_test, measure)


def _test_each_group(
    pair: PairedModels, harnesses_by_title: Mapping[str, list[str]]
) -> dict[str, PairedTest]:
    tests = {}
    for title, harnesses in harnesses_by_title.items():
        test = pair.test(harnesses)
        if test:
            tests[title] = test
    return dict(zip(tests, apply_holm_correction(list(tests.values())), strict=True))


def count_passes(scores: BatchScores) -> PassCount:
    rewards = estimate_rewards(scores.episodes) if scores.episodes else None
    return PassCount(
        passed=sum(episode.passed for episode in scores.episodes),
        episodes=len(scores.episodes),
        dropped=len(scores.lost),
        caught=scores.caught,
        cut_off=sum(episode.truncated_replies > 0 for episode in scores.episodes),
        rate=estimate_pass_rate(scores.episodes) if scores.episodes else None,
        reward=rewards.mean if rewards else None,
        parts=rewards.parts if rewards else {},
    )

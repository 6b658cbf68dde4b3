"""The before-and-after comparison that the terminal and the report both open with."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.intervals import Estimate, estimate_pass_rate
from lorimer.evaluation.paired import PairedTest, apply_holm_correction, collect_outcomes, run_paired_test
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import group_harnesses
from lorimer.harness.whitebox.space import parse_levels

_BLACK_BOX_HUES = 4


@dataclass(frozen=True)
class Score:
    passed: int
    episodes: int
    dropped: int
    caught: int
    rate: Estimate | None

    @classmethod
    def of(cls, sheet: BatchScores) -> "Score":
        episodes = sheet.episodes
        return cls(
            passed=sum(episode.passed for episode in episodes),
            episodes=len(episodes),
            dropped=len(sheet.lost),
            caught=sheet.caught,
            rate=estimate_pass_rate(episodes) if episodes else None,
        )


@dataclass(frozen=True)
class Panel:
    """`hue` is its class in the style sheet."""

    title: str
    hue: str
    harnesses: list[str]
    is_seen: bool
    is_black_box: bool
    scores: dict[str, Score]  # by checkpoint
    test: PairedTest | None

    @property
    def name(self) -> str:
        return self.harnesses[0] if self.is_black_box else self.title


@dataclass(frozen=True)
class Answer:
    """Tests run from `start` to `last`. Once there has been RL, `start` is the last checkpoint before it."""

    checkpoints: list[str]
    start: str
    last: str
    panels: list[Panel]


def answer_from(models: Mapping[str, ScoredCheckpoint]) -> Answer | None:
    if not models:
        return None
    names = list(models)
    start, last = "warm-start" if "warm-start" in names[:-1] else names[0], names[-1]
    seen = models[last].seen
    parts = group_harnesses({name for model in models.values() for name in model.sheet.harnesses}, seen)
    before, after = collect_outcomes(models[start]), collect_outcomes(models[last])
    tests = {
        title: test
        for title, own in parts.items()
        if start != last and (test := run_paired_test(before, after, own))
    }
    tests = dict(zip(tests, apply_holm_correction(list(tests.values())), strict=True))
    made: list[Panel] = []
    for title, own in parts.items():
        is_box, boxes = not parse_levels(own[0]), sum(panel.is_black_box for panel in made)
        hue = f"box{boxes % _BLACK_BOX_HUES}" if is_box else "seen" if own[0] in seen else "unseen"
        scores = {name: Score.of(model.sheet.for_harnesses(own)) for name, model in models.items()}
        made.append(Panel(title, hue, own, own[0] in seen, is_box, scores, tests.get(title)))
    return Answer(names, start, last, made)

"""This module defines the six ways to rewrite a task, and their scores in Envs-FORGE (arXiv 2608.14312).

An action is a change and a direction. For a task with pass rate p, the paper predicts and scores it so:

    shift = delta[change] * gamma[direction]
    p'    = clip(p + shift, 0, 1)
    F(p') = exp(-(p' - 0.5)^2 / (2 * 0.2^2))
"""

import math
from typing import Literal, NamedTuple, get_args

Change = Literal["increase", "reduce", "diversify"]
Direction = Literal["in_depth", "in_breadth"]

Method = Literal["posterior", "paper", "fixed", "easy-to-hard", "few-shot", "self-instruct", "evol-instruct"]
# These methods can plan from a table of pass rates alone. easy-to-hard needs the tasks themselves.
METHODS: tuple[Method, ...] = tuple(method for method in get_args(Method) if method != "easy-to-hard")

_DELTA: dict[Change, float] = {"increase": -0.25, "reduce": 0.25, "diversify": 0.0}
_GAMMA: dict[Direction, float] = {"in_depth": 1.0, "in_breadth": 0.65}
_TARGET_PASS_RATE = 0.5
_SIGMA = 0.2
_UNMEASURED_PASS_RATE = 0.5


class Action(NamedTuple):
    """An action is one way to rewrite a task.

    `change` says what happens to the difficulty. A rewrite `in_depth` keeps the task's skills, and one
    `in_breadth` moves to adjacent skills.
    """

    change: Change
    direction: Direction

    def __str__(self) -> str:
        return f"{self.change} {self.direction}"


ACTIONS = tuple(Action(change, direction) for change in _DELTA for direction in _GAMMA)


def get_paper_shift(action: Action) -> float:
    """Return how far the paper expects an action to move a pass rate."""
    return _DELTA[action.change] * _GAMMA[action.direction]


def predict_pass_rate(pass_rate: float | None, action: Action) -> float:
    """Return the paper's prediction p' of the pass rate after an action. None is an unmeasured rate."""
    before = _UNMEASURED_PASS_RATE if pass_rate is None else pass_rate
    return min(max(before + get_paper_shift(action), 0.0), 1.0)


def score_pass_rate(pass_rate: float) -> float:
    """Return the paper's frontier score F.

    It is 1 for a task that is passed half of the time, where a group of episodes is most informative.
    """
    return math.exp(-((pass_rate - _TARGET_PASS_RATE) ** 2) / (2 * _SIGMA**2))


def is_futile(pass_rate: float | None, action: Action) -> bool:
    """Return whether an action makes a never-passed task harder, or an always-passed task easier.

    Because p' is clipped, such an action would tie with diversify.
    """
    return action.change != "diversify" and predict_pass_rate(pass_rate, action) == pass_rate

"""The six ways to rewrite a task, and how Envs-FORGE (arXiv 2608.14312) scores them."""

import math
from typing import Literal, NamedTuple, get_args

Change = Literal["increase", "reduce", "diversify"]
Direction = Literal["in_depth", "in_breadth"]

Method = Literal["posterior", "paper", "fixed", "easy-to-hard", "few-shot", "self-instruct", "evol-instruct"]
# Those that can plan from a table of pass rates.
METHODS: tuple[Method, ...] = tuple(one for one in get_args(Method) if one != "easy-to-hard")

_DELTA: dict[Change, float] = {"increase": -0.25, "reduce": 0.25, "diversify": 0.0}
_GAMMA: dict[Direction, float] = {"in_depth": 1.0, "in_breadth": 0.65}
_FRONTIER = 0.5
_FRONTIER_WIDTH = 0.2
_UNMEASURED = 0.5


class Action(NamedTuple):
    change: Change
    direction: Direction

    def __str__(self) -> str:
        return f"{self.change} {self.direction}"


ACTIONS = tuple(Action(change, direction) for change in _DELTA for direction in _GAMMA)


def published_shift(action: Action) -> float:
    return _DELTA[action.change] * _GAMMA[action.direction]


def predicted_pass_rate(pass_rate: float | None, action: Action) -> float:
    before = _UNMEASURED if pass_rate is None else pass_rate
    return min(max(before + published_shift(action), 0.0), 1.0)


def is_futile(pass_rate: float | None, action: Action) -> bool:
    """Harder for a task never passed, or easier for one always passed. Clipping ties these with diversify."""
    return action.change != "diversify" and predicted_pass_rate(pass_rate, action) == pass_rate


def frontier_score(pass_rate: float) -> float:
    """1 for a task passed half the time, where a group of rollouts says most."""
    return math.exp(-((pass_rate - _FRONTIER) ** 2) / (2 * _FRONTIER_WIDTH**2))

"""This module defines the episode that a reward function gets. It is part of the public API.

Each worker process of a reward function imports it, so it must import only the standard library.
"""

from dataclasses import dataclass, field
from typing import Any


class _Subscriptable:
    def __getitem__(self, name: str) -> Any:
        """Return a field by its name, so that `episode["task"]` is `episode.task`."""
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


@dataclass(frozen=True)
class TestsResult(_Subscriptable):
    """A TestsResult says what a task's own tests made of an episode."""

    __test__ = False  # pytest would take the class for a suite, because of its name.

    reward: float
    """The tests' reward. It is 0 if the agent broke them."""
    parts: dict[str, float] = field(default_factory=dict)
    """The other numbers that the tests wrote beside their reward."""
    results: dict[str, str] = field(default_factory=dict)
    """Each test's result by its name: "passed", "failed" or "skipped"."""
    output: str = ""
    """The end of what the tests printed."""

    @property
    def passed(self) -> bool:
        return self.reward >= 1


@dataclass(frozen=True)
class RewardEpisode(_Subscriptable):
    """A RewardEpisode is a finished episode, as a reward function, a match or a judge sees it."""

    task: dict[str, Any]
    """The whole row, or the metadata of a task that is a folder."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The agent's conversation, in the format of OpenAI's Chat Completions. The `content` of a message with
    images is a list of parts, in which each image is a data URL."""
    final_answer: str = ""
    """What the agent answered in the end. It is empty if the agent gave no answer."""
    tests: TestsResult | None = None
    """The result of the task's tests, or None if it has none."""
    prompt: str = ""
    """The task's instruction."""
    ending: str = "finished"
    """Why the episode stopped, such as "finished", "out of turns" or "reply truncated"."""
    harness: str = ""
    """The name of the harness."""
    diff: str = ""
    """What the agent changed in its working folder, as a unified diff. Only a task with tests has one."""
    all_messages: list[dict[str, Any]] = field(default_factory=list)
    """The `messages` together with those of the harness's side calls, such as a sub-agent's."""

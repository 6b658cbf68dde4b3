"""This module defines what people read of an episode: its transcript, its evidence and its prompts."""

from typing import Any, Literal

from pydantic import Field

from lorimer.core.records import Record

TestResult = Literal["passed", "failed", "skipped"]
# What cut a reply short: one of three settings of [episode], the harness's request, or the model's server.
CutBy = Literal["reply_tokens", "context_tokens", "max_tokens", "harness", "server"]


class ToolUse(Record):
    """A ToolUse is one tool call in a transcript."""

    id: str
    name: str
    arguments: dict[str, Any]


class TranscriptMessage(Record):
    """A TranscriptMessage is one message of an episode, in readable form.

    A reply of the policy has the index of its model `call`, and keeps the raw text that it was parsed from in
    `written`. A tool's result has the id of the tool call that it `answers`.
    """

    role: str
    text: str
    reasoning: str = ""
    tool_calls: list[ToolUse] = Field(default_factory=list)
    answers: str = ""
    written: str | None = None
    call: int | None = None
    truncated: bool | None = None  # as in ModelCall, and also for an external model's reply
    is_side: bool = False  # it belongs to a black box's side call, such as for a title or a sub-agent
    # These are the names of the images that `text` refers to.
    images: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)


class SourceScore(Record):
    """A SourceScore is what one source of reward, such as the function or the judge, gave an episode."""

    value: float
    parts: dict[str, float] = Field(default_factory=dict)
    explanation: str = ""
    weight: float = 1.0  # The reward is the weighted mean of its sources' values.


class Evidence(Record):
    """Evidence is what an episode's reward rests on.

    `problem` says why the tests gave no reward, or why the reward was not earned. `scores` has each source's
    score by the source's name. It is empty if the tests are the only source.
    """

    problem: str = ""
    output: str = ""  # the end of what the tests printed
    tests: dict[str, TestResult] = Field(default_factory=dict)
    tests_left_out: int = 0  # how many more tests there were than `tests` lists
    parts: dict[str, float] = Field(default_factory=dict)  # the named components of the tests' reward
    diff: str = ""  # what the agent changed
    harness_output: str = ""  # the last that a black-box harness printed, if it crashed
    scores: dict[str, SourceScore] = Field(default_factory=dict)
    task: dict[str, str] = Field(default_factory=dict)  # the row's or metadata's fields, shortened for people


class ToolDefinition(Record):
    """A ToolDefinition is a tool as a harness offered it to the model."""

    name: str
    description: str
    parameters: str  # a JSON Schema, as JSON text


class LoggedCall(Record):
    """A LoggedCall says what the model was shown in one call. Its numbers index the lists of a `PromptLog`.

    The prompt is that of the `parent` call, and then these `pieces`, which start with the parent's reply.
    """

    parent: int | None
    purpose: str
    tool_list: int
    pieces: list[int]
    prompt_tokens: int
    reply_tokens: int
    cut_by: CutBy | None


class PromptLog(Record):
    """A PromptLog holds each call's tools, and its prompt as the chat template rendered it.

    An external model renders its own prompts, so its log has no pieces.
    """

    calls: list[LoggedCall]
    pieces: list[str]
    tool_lists: list[list[ToolDefinition]]

    def join_prompt(self, index: int | None) -> str:
        """Return the whole text of one call's prompt."""
        numbers: list[int] = []
        while index is not None:
            numbers = self.calls[index].pieces + numbers
            index = self.calls[index].parent
        return "".join(self.pieces[number] for number in numbers)


class EpisodeTexts(Record):
    """EpisodeTexts are the part of an episode that people read."""

    transcript: list[TranscriptMessage]
    evidence: Evidence | None = None
    prompt_log: PromptLog | None = None  # the first release kept none

    def list_image_names(self) -> list[str]:
        """Return the name of each image in the transcript, once and in order."""
        return list(dict.fromkeys(name for message in self.transcript for name in message.images))

"""This module defines the tokens of the calls to a model, and counts them."""

from collections.abc import Sequence

from pydantic import Field

from lorimer.core.images import ImagePlace
from lorimer.core.records import Record
from lorimer.core.tokens import CallTokens
from lorimer.core.wording import format_count


class ModelUsage(Record):
    """ModelUsage totals the calls to an external model. `cost` is in the currency of its prices."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "ModelUsage") -> "ModelUsage":
        return ModelUsage(**{name: value + getattr(other, name) for name, value in self})

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def summary(self, accepted: int = 0) -> str:
        """Describe the usage. For a model that wrote tasks, `accepted` of them passed the gate."""
        calls = format_count(self.calls, "call")
        text = f"{calls}, {self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        if accepted:
            text += f", {self.tokens // accepted:,} for each accepted task"
        if self.cost:
            text += f"; at its prices, {self.cost:.4g}"
        return text


class ModelCall(Record):
    """A ModelCall holds the tokens of one call to the policy.

    `parent` is the index of the earlier call that this one continues. The prompt is the parent's prompt, then
    the parent's completion, then `added_token_ids`.

    `versions` has the weight version that sampled each token, and is empty outside training. `truncated` says
    that a limit on tokens cut the completion short; it is None where that was not recorded.

    `images` says which of `added_token_ids` stand for which image. All images have the same token ids.

    `routing` says which experts the engine chose, in the encoding of `core.routing`. It is empty unless a
    mixture of experts is being trained. It is a hundred times the size of the token ids, and only the trainer
    reads it, so it is never written as JSON.
    """

    parent: int | None
    added_token_ids: list[int]
    completion_token_ids: list[int]
    logprobs: list[float]
    versions: list[int] = Field(default_factory=list)
    truncated: bool | None = None
    images: list[ImagePlace] = Field(default_factory=list, exclude_if=lambda images: not images)
    routing: bytes = Field(default=b"", exclude=True, repr=False)


def build_prompts(calls: Sequence[ModelCall]) -> list[list[int]]:
    """Return the full prompt of each call."""
    prompts: list[list[int]] = []
    for call in calls:
        parent = call.parent
        inherited = [] if parent is None else prompts[parent] + calls[parent].completion_token_ids
        prompts.append(inherited + call.added_token_ids)
    return prompts


def count_prompt_tokens(calls: Sequence[CallTokens]) -> list[int]:
    """Return the length of each call's full prompt, without building it."""
    lengths: list[int] = []
    for call in calls:
        parent = call.parent
        inherited = 0 if parent is None else lengths[parent] + len(calls[parent].completion_token_ids)
        lengths.append(inherited + len(call.added_token_ids))
    return lengths


def count_usage(calls: Sequence[CallTokens]) -> ModelUsage:
    """Return the calls' tokens as an API would count them, with each call's whole prompt."""
    return ModelUsage(
        calls=len(calls),
        input_tokens=sum(count_prompt_tokens(calls)),
        output_tokens=sum(len(call.completion_token_ids) for call in calls),
    )


def count_branches(calls: Sequence[CallTokens]) -> int:
    """Return the number of branches in the tree of calls, which is the number of calls with no child."""
    parents = {call.parent for call in calls if call.parent is not None}
    return len(calls) - len(parents)

"""An episode's tree of calls as the straight sequences that veRL trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.core.records import ModelCall, build_prompts


@dataclass
class Row:
    """`mask` and `logprobs` run beside `response`. Both are 0 at a token that is only context."""

    prompt: list[int]
    response: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(self, context: list[int], call: ModelCall) -> None:
        self.response += context + call.completion_token_ids
        self.mask += [0] * len(context) + [1] * len(call.completion_token_ids)
        self.logprobs += [0.0] * len(context) + call.logprobs


def rows_of(calls: Sequence[ModelCall], prompt_length: int, response_length: int) -> list[Row]:
    """Each sampled token is trained in one row, after exactly the tokens that it was sampled after.

    A call goes on its parent's row if that row ends with the parent and has room. Otherwise it starts a
    row, and what the prompt cannot hold of its context leads the response. So nothing is ever cut.
    """
    rows: list[Row] = []
    ending_with: dict[int | None, Row] = {}
    for index, (call, prompt) in enumerate(zip(calls, build_prompts(calls), strict=True)):
        row, context = ending_with.get(call.parent), call.added_token_ids
        if row and len(row.response) + len(context) + len(call.completion_token_ids) <= response_length:
            del ending_with[call.parent]
        else:
            row, context = Row(prompt[:prompt_length]), prompt[prompt_length:]
            rows.append(row)
        row.extend(context, call)
        if len(row.response) > response_length:
            raise ValueError(f"call {index} does not fit in {prompt_length} + {response_length} tokens")
        ending_with[index] = row
    return rows

"""This module flattens an episode's tree of calls into the straight sequences that veRL trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.core.records.calls import ModelCall, build_prompts


@dataclass
class TrainingSequence:
    """A training sequence is a prompt and a response, which may hold several calls with context between them.

    `mask` and `logprobs` have one entry for each token of `response`. Both are 0 at a token of context.
    """

    prompt: list[int]
    response: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(self, context: list[int], call: ModelCall) -> None:
        self.response += context + call.completion_token_ids
        self.mask += [0] * len(context) + [1] * len(call.completion_token_ids)
        self.logprobs += [0.0] * len(context) + call.logprobs


def split_into_sequences(
    calls: Sequence[ModelCall], prompt_length: int, response_length: int
) -> list[TrainingSequence]:
    """Return sequences that train each sampled token once, after exactly the tokens it was sampled after.

    A call joins its parent's sequence if that sequence ends with the parent and has room. Otherwise the
    call starts a new sequence. Context that does not fit in the prompt goes at the start of the response,
    so nothing is ever cut.
    """
    sequences: list[TrainingSequence] = []
    sequence_by_last_call: dict[int | None, TrainingSequence] = {}
    for index, (call, prompt) in enumerate(zip(calls, build_prompts(calls), strict=True)):
        sequence = sequence_by_last_call.get(call.parent)
        new_tokens = len(call.added_token_ids) + len(call.completion_token_ids)
        if sequence and len(sequence.response) + new_tokens <= response_length:
            del sequence_by_last_call[call.parent]
            sequence.extend(call.added_token_ids, call)
        else:
            sequence = TrainingSequence(prompt[:prompt_length])
            sequence.extend(prompt[prompt_length:], call)
            sequences.append(sequence)

        if len(sequence.response) > response_length:
            raise ValueError(f"call {index} does not fit in {prompt_length} + {response_length} tokens")
        sequence_by_last_call[index] = sequence
    return sequences

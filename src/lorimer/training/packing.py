"""Episodes packed as prefix trees, so that a step computes each shared token once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lorimer.model.tree import Span, TokenTree
from lorimer.records import Episode


@dataclass(frozen=True)
class Sample:
    """One model call: its prompt and completion, and the advantage of its episode."""

    tokens: list[int]
    completion_length: int
    logprobs: list[float]
    advantage: float


@dataclass
class Pack:
    """One tree. The other lists have an entry for each sampled token, even where episodes share it."""

    tree: TokenTree = field(default_factory=TokenTree)
    spans: list[Span] = field(default_factory=list)
    context_nodes: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)

    def add(self, sample: Sample) -> None:
        path: list[int] = []
        # The last token is only a target: nothing is predicted from it.
        if fresh := self.tree.grow(path, sample.tokens[:-1]):
            self.spans.append(Span(path, fresh))
        self.context_nodes += path[-sample.completion_length :]
        self.targets += sample.tokens[-sample.completion_length :]
        self.sampled_logprobs += sample.logprobs
        self.advantages += [sample.advantage] * sample.completion_length

    def growth(self, sample: Sample) -> int:
        path: list[int] = []
        self.tree.follow(path, sample.tokens[:-1])
        return len(sample.tokens) - 1 - len(path)


def samples_of(episode: Episode, advantage: float) -> list[Sample]:
    return [
        Sample(prompt + call.completion_token_ids, len(call.completion_token_ids), call.logprobs, advantage)
        for prompt, call in zip(episode.prompts(), episode.calls, strict=True)
    ]


def pack(samples: Iterable[Sample], max_tokens: int) -> Iterator[Pack]:
    """Trees of at most `max_tokens` nodes. A longer sequence gets a tree of its own."""
    current = Pack()
    for sample in sorted(samples, key=lambda sample: sample.tokens):
        only_extends = len(current.tree) + current.growth(sample) == len(sample.tokens) - 1
        if len(current.tree) + current.growth(sample) > max_tokens and not only_extends:
            yield current
            current = Pack()
        current.add(sample)
    if current.targets:
        yield current

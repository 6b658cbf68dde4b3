"""What is measured, and the published figures that it is compared with."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu.work import multi_turn_group, plain_sequences
from lorimer.core.records.episodes import Batch


@dataclass(frozen=True)
class Case:
    """`published` is prime-rl's tokens a second on one H100, for plain sequences of that length."""

    make_batch: Callable[[random.Random, int], Batch]
    length: int
    published: int

    @property
    def name(self) -> str:
        return f"{self.make_batch.__name__.replace('_', ' ')}, {self.length // 1024}k"


MICRO_BATCH_TOKENS = 65_536
LORA_RANKS = {"Qwen3-4B": 16, "Qwen3-0.6B": 0}
CASES = {
    "Qwen3-4B": [
        Case(plain_sequences, 16_384, published=6230),
        Case(multi_turn_group, 16_384, published=6230),
        Case(plain_sequences, 65_536, published=4160),
    ],
    "Qwen3-0.6B": [
        Case(plain_sequences, 16_384, published=11_900),
        Case(multi_turn_group, 16_384, published=11_900),
    ],
}

"""This module makes up episodes that are shaped like a coding agent's, without a model."""

import random
import string

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Episode
from lorimer.core.records.texts import Evidence, ToolUse, TranscriptMessage
from lorimer.core.routing import encode_routing

GROUPS = 64
GROUP_SIZE = 8
VOCABULARY = 151_936

_SYSTEM_TOKENS = 12_000
_TASK_TOKENS = 500
_TURNS = 50
_REPLY_TOKENS = 15_000  # in all the turns
_RESULT_TOKENS = 22_500
# In every fourth episode, the harness compacts its history halfway, which opens a second branch.
_COMPACTING_EVERY = 4
# These are Qwen3-30B-A3B's.
LAYERS = 48
_EXPERTS = 128
_EXPERTS_PER_TOKEN = 8

Tokens = NDArray[np.int64]


class EpisodeMaker:
    """All episodes share a system prompt, and a group shares its task. Each token is a word of the text.

    Tokens are drawn one by one from Zipf's law, so nothing repeats as code does, and little compresses.
    """

    def __init__(self, has_routing: bool = False) -> None:
        rng = np.random.default_rng(0)
        frequencies = 1 / np.arange(1, VOCABULARY + 1)
        self._draws = rng.choice(rng.permutation(VOCABULARY), 1 << 20, p=frequencies / frequencies.sum())

        speller = random.Random(0)
        words = (speller.choices(string.ascii_lowercase, k=speller.randint(1, 5)) for _ in range(VOCABULARY))
        self._words = np.array([speller.choice("       \n.") + "".join(word) for word in words], object)

        self._system = self._draw(rng, _SYSTEM_TOKENS)
        shape = (4 * _SYSTEM_TOKENS, LAYERS, _EXPERTS_PER_TOKEN)
        self._experts = rng.integers(_EXPERTS, size=shape, dtype=np.uint8) if has_routing else None

    def make(self, task: str, harness: str, number: int) -> Episode:
        """Return the batch's episode with this number, which has 50,000 tokens unless it compacts."""
        rng = np.random.default_rng([1, number])
        task_tokens = self._draw(np.random.default_rng([2, number // GROUP_SIZE]), _TASK_TOKENS)
        replies = self._draw_pieces(rng, _REPLY_TOKENS, _TURNS)
        results = [task_tokens, *self._draw_pieces(rng, _RESULT_TOKENS, _TURNS - 1)]
        compacts = number % _COMPACTING_EVERY == 0

        calls = []
        transcript = [TranscriptMessage(role="system", text=self._spell(self._system))]
        for turn, (result, reply) in enumerate(zip(results, replies, strict=True)):
            opens_branch = turn == 0 or (compacts and turn == _TURNS // 2)
            added = np.concatenate([self._system, result]) if opens_branch else result
            calls.append(self._make_call(rng, None if opens_branch else turn - 1, added, reply))
            transcript += self._make_messages(turn, result, reply)

        has_passed = number % 2 == 0
        return Episode(
            task=task,
            harness=harness,
            reward=float(has_passed),
            ending="finished",
            compactions=int(compacts),
            calls=calls,
            transcript=transcript,
            evidence=Evidence(
                output=self._spell(self._draw(rng, 500)),
                tests={f"test_{index}": "passed" if has_passed else "failed" for index in range(20)},
                diff=self._spell(self._draw(rng, 1000)),
            ),
        )

    def _make_call(
        self, rng: np.random.Generator, parent: int | None, added: Tokens, reply: Tokens
    ) -> ModelCall:
        routing = b""
        if self._experts is not None:
            start = rng.integers(len(self._experts) // 2)
            rows = len(added) + len(reply) - (parent is None)
            routing = encode_routing(self._experts[start : start + rows])
        return ModelCall(
            parent=parent,
            added_token_ids=added.tolist(),
            completion_token_ids=reply.tolist(),
            logprobs=(-rng.exponential(0.5, len(reply))).astype(np.float32).tolist(),
            versions=[0] * len(reply),
            truncated=False,
            routing=routing,
        )

    def _make_messages(self, turn: int, result: Tokens, reply: Tokens) -> list[TranscriptMessage]:
        thought, command = map(self._spell, np.array_split(reply, 2))
        return [
            TranscriptMessage(
                role="tool" if turn else "user",
                text=self._spell(result),
                answers=f"call{turn - 1}" if turn else "",
            ),
            TranscriptMessage(
                role="assistant",
                text="",
                reasoning=thought,
                tool_calls=[ToolUse(id=f"call{turn}", name="bash", arguments={"command": command})],
                written=thought + command,
                call=turn,
                truncated=False,
            ),
        ]

    def _draw(self, rng: np.random.Generator, count: int) -> Tokens:
        tokens: Tokens = self._draws[rng.integers(len(self._draws), size=count)]
        return tokens

    def _draw_pieces(self, rng: np.random.Generator, total: int, pieces: int) -> list[Tokens]:
        cuts = np.sort(rng.choice(np.arange(1, total), pieces - 1, replace=False))
        return np.split(self._draw(rng, total), cuts)

    def _spell(self, tokens: Tokens) -> str:
        return "".join(self._words[tokens].tolist())

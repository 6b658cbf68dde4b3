"""`python -m benchmarks.engine.sides SIDE` replays recorded groups, which arrive one after another.

Each side samples its own replies, as long as the recorded ones. The next prompt is the last one, that
reply and the recorded result of its tool, which takes a moment.
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import recorded
from lorimer.core.records.episodes import Episode
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread, run_beside_model

_GROUPS = 6
_SECONDS_APART = 0.5
_TOOL_SECONDS = 0.05
# A _Generate samples a reply of a given length to one prompt. A _GenerateMany does so for several prompts.
_Generate = Callable[[list[int], int], Awaitable[list[int]]]
_GenerateMany = Callable[[list[list[int]], int], list[list[int]]]


@dataclass(frozen=True)
class _WaitingCall:
    prompt: list[int]
    length: int
    reply: asyncio.Future[list[int]]


async def _replay(generate: _Generate) -> dict[str, float]:
    async def replay_episode(episode: Episode, delay: float) -> int:
        await asyncio.sleep(delay)
        sequences: list[list[int]] = []
        for call in episode.calls:
            history = [] if call.parent is None else sequences[call.parent]
            prompt = history + call.added_token_ids
            reply = await generate(prompt, len(call.completion_token_ids))
            if len(reply) != len(call.completion_token_ids):
                raise SystemExit("a reply was not as long as asked")
            sequences.append(prompt + reply)
            await asyncio.sleep(_TOOL_SECONDS)
        return sum(len(call.completion_token_ids) for call in episode.calls)

    await generate([5] * 20, 4)  # The first call warms the model up, and is not timed.
    started = time.perf_counter()
    replays = []
    for index, group in enumerate(recorded.groups()[:_GROUPS]):
        replays += [replay_episode(episode, index * _SECONDS_APART) for episode in group]
    tokens = await asyncio.gather(*replays)
    return {"seconds": time.perf_counter() - started, "tokens": sum(tokens), "episodes": len(tokens)}


def _ours() -> _Generate:
    engine = EmbeddedEngine(Policy(recorded.MODEL, precision="float32"), 16384, stop_tokens=frozenset())
    seeds = count()

    async def generate(prompt: list[int], length: int) -> list[int]:
        generation = await engine.generate(prompt, Sampling(length, 1.0, next(seeds)))
        return generation.tokens

    return generate


def _in_batches(generate_many: _GenerateMany) -> _Generate:
    """Whenever the model is free, give it all the calls that are waiting."""
    waiting: list[_WaitingCall] = []
    model_lock = asyncio.Lock()

    async def generate(prompt: list[int], length: int) -> list[int]:
        reply: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        waiting.append(_WaitingCall(prompt, length, reply))
        await asyncio.sleep(0.005)  # This lets calls that arrive together join one batch.
        async with model_lock:
            if not reply.done():
                calls = waiting.copy()
                waiting.clear()
                prompts = [call.prompt for call in calls]
                longest = max(call.length for call in calls)
                replies = await call_on_model_thread(partial(generate_many, prompts, longest))
                for call, tokens in zip(calls, replies, strict=True):
                    call.reply.set_result(tokens[: call.length])
        return await reply

    return generate


def _theirs(side: str) -> _Generate:
    model: Any = AutoModelForCausalLM.from_pretrained(recorded.MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.generation_config.eos_token_id = None

    def settings(length: int, **more: Any) -> GenerationConfig:
        return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length, pad_token_id=0, **more)

    def generate(prompts: list[list[int]], length: int) -> list[list[int]]:
        width = max(map(len, prompts))
        tokens = torch.tensor(
            [[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device
        )
        output = model.generate(tokens.clamp(min=0), settings(length), attention_mask=(tokens >= 0).long())
        return list(output[:, width:].tolist())

    def generate_batch(prompts: list[list[int]], length: int) -> list[list[int]]:
        """Small pages and a lasting manager share prefixes. Unsized, it would fit only the first call."""
        sizes = ContinuousBatchingConfig(
            page_size=32,
            num_blocks=1024,
            max_batch_tokens=256,
            max_requests_per_batch=64,
            max_blocks_per_request=32,
        )
        results = model.generate_batch(
            prompts, settings(length, eos_token_id=-1), sizes, persistent_manager=True, warmup=False
        )
        return [result.generated_tokens for result in results.values()]

    return _in_batches(generate if side == "generate" else generate_batch)


if __name__ == "__main__":
    generate_reply = _ours() if sys.argv[1] == "ours" else _theirs(sys.argv[1])
    print(json.dumps(run_beside_model(_replay(generate_reply))))

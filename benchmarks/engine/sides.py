"""`python -m benchmarks.engine.sides SIDE` replays recorded groups, which arrive one after another.

Each side samples its own replies, as long as the recorded ones. The next prompt is the last one, that
reply and the recorded result of its tool, which takes a moment.
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import recorded
from lorimer.core.records import Episode
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread, run_beside_model

_GROUPS, _SECONDS_APART, _TOOL_SECONDS = 6, 0.5, 0.05
_Ask = Callable[[list[int], int], Awaitable[list[int]]]
_Many = Callable[[list[list[int]], int], list[list[int]]]


async def _replay(ask: _Ask) -> dict[str, float]:
    async def play(episode: Episode, delay: float) -> int:
        await asyncio.sleep(delay)
        ends: list[list[int]] = []
        for call in episode.calls:
            prompt = ([] if call.parent is None else ends[call.parent]) + call.added_token_ids
            ends.append(prompt + (said := await ask(prompt, len(call.completion_token_ids))))
            if len(said) != len(call.completion_token_ids):
                raise SystemExit("a reply was not as long as asked")
            await asyncio.sleep(_TOOL_SECONDS)
        return sum(len(call.completion_token_ids) for call in episode.calls)

    await ask([5] * 20, 4)
    started, groups = time.perf_counter(), recorded.groups()[:_GROUPS]
    tokens = await asyncio.gather(
        *(play(one, at * _SECONDS_APART) for at, group in enumerate(groups) for one in group)
    )
    return {"seconds": time.perf_counter() - started, "tokens": sum(tokens), "episodes": len(tokens)}


def _ours() -> _Ask:
    engine, seeds = (
        EmbeddedEngine(Policy(recorded.MODEL, precision="float32"), 16384, stop_tokens=frozenset()),
        iter(range(10**6)),
    )

    async def ask(prompt: list[int], length: int) -> list[int]:
        return (await engine.generate(prompt, Sampling(length, 1.0, next(seeds)))).tokens

    return ask


def _in_batches(sample: _Many) -> _Ask:
    """Whenever the model is free, it takes all the calls that are waiting."""
    waiting: list[tuple[list[int], int, asyncio.Future[list[int]]]] = []
    turn = asyncio.Lock()

    async def ask(prompt: list[int], length: int) -> list[int]:
        reply: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        waiting.append((prompt, length, reply))
        await asyncio.sleep(0.005)  # for those that come together
        async with turn:
            if not reply.done():
                taken, waiting[:] = waiting[:], []
                said = await call_on_model_thread(
                    partial(sample, [one[0] for one in taken], max(one[1] for one in taken))
                )
                for (_, wanted, future), tokens in zip(taken, said, strict=True):
                    future.set_result(tokens[:wanted])
        return await reply

    return ask


def _theirs(side: str) -> _Ask:
    model: Any = AutoModelForCausalLM.from_pretrained(recorded.MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.generation_config.eos_token_id = None

    def settings(length: int, **more: Any) -> GenerationConfig:
        return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length, pad_token_id=0, **more)

    def generate(prompts: list[list[int]], length: int) -> list[list[int]]:
        width = max(map(len, prompts))
        tokens = torch.tensor([[-1] * (width - len(one)) + one for one in prompts], device=model.device)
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
        return [one.generated_tokens for one in results.values()]

    return _in_batches(generate if side == "generate" else generate_batch)


if __name__ == "__main__":
    print(json.dumps(run_beside_model(_replay(_ours() if sys.argv[1] == "ours" else _theirs(sys.argv[1])))))

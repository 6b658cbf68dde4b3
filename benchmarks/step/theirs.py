"""This is TRL's side. `python -m benchmarks.step.theirs OURS OUT` uses the prompts that Lorimer used."""

import asyncio
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step import work
from lorimer.gateway.formats.fenced import Fenced
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.rollout.episode import Assignment
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes


class _Stopwatch(TrainerCallback):
    """TRL samples inside its training step, so these two events enclose all of it."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


async def _rewards(assignments: list[Assignment], replies: list[str]) -> list[float]:
    sandboxes = BubblewrapSandboxes(work.SANDBOX)
    slots = asyncio.Semaphore(8)

    async def reward(assignment: Assignment, reply: str) -> float:
        tools = ToolSet(HarnessSpace().build_options(assignment.harness), assignment.tool_variant)
        async with slots, sandboxes.open(assignment.task) as sandbox:
            for _, _, call in islice(Fenced().find(reply, tools.tools), 1):
                await tools.execute(call, lambda command: sandbox.run(command, work.SANDBOX.command_seconds))
            return (await sandbox.verify()).reward or 0.0

    return await asyncio.gather(*map(reward, assignments, replies))


def time_steps(prompt_tokens: list[list[int]]) -> list[dict[str, float]]:
    tokenizer = AutoTokenizer.from_pretrained(work.MODEL)
    prompts = [str(tokenizer.decode(tokens)) for tokens in prompt_tokens]
    if [tokenizer.encode(prompt) for prompt in prompts] != prompt_tokens:
        raise SystemExit("TRL would not see the same prompt tokens")
    assignments = [group[0] for groups in work.steps() for group in groups]
    passed: list[float] = []

    def sandbox_reward(completions: list[str], index: list[int], **_: Any) -> list[float]:
        rewards = asyncio.run(_rewards([assignments[row] for row in index], completions))
        passed.append(sum(rewards))
        return rewards

    stopwatch = _Stopwatch()
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        settings = GRPOConfig(
            output_dir=scratch,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            num_generations=work.GROUP_SIZE,
            per_device_train_batch_size=work.GROUP_SIZE,
            gradient_accumulation_steps=work.TASKS,
            max_completion_length=work.EPISODE.reply_tokens,
            temperature=work.EPISODE.temperature,
            learning_rate=work.LEARNING_RATE,
            epsilon_high=0.28,
            max_steps=work.UNTIMED_STEPS + work.TIMED_STEPS,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.float32),
            processing_class=tokenizer,
            reward_funcs=sandbox_reward,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": prompts, "index": list(range(len(prompts)))}),
            callbacks=[stopwatch],
        ).train()
    return [
        {"seconds": seconds, "passed": count}
        for seconds, count in zip(stopwatch.seconds, passed, strict=True)
    ]


if __name__ == "__main__":
    ours, out = map(Path, sys.argv[1:])
    every_prompt = [prompt for step in json.loads(ours.read_text()) for prompt in step["prompts"]]
    out.write_text(json.dumps(time_steps(every_prompt)))

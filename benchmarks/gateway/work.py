"""Every gateway serves the same episode, in which a shell agent reads one log after another."""

import random
from dataclasses import dataclass
from functools import cache
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 16384
TURNS = 38
# The prompts of these turns lie on both sides of 8,192 tokens.
LATE_TURNS = range(TURNS - 6, TURNS)
REPLY_HEADER = "<|im_start|>assistant\n"

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "bash",
            "description": "Run a shell command.",
            "parameters": {
                "type": "object",
                "properties": {"command": {"type": "string"}},
                "required": ["command"],
            },
        },
    }
]

_SYSTEM = "You are a careful engineer at a shell. Run one command at a time and read its output."
_SUBJECTS = ("the scheduler", "a worker", "the cache", "the database", "a client", "the uploader")
_VERBS = ("opened", "rejected", "retried", "finished reading", "could not find", "is waiting for")
_OBJECTS = ("the lock file", "a stale connection", "the nightly report", "an empty batch", "its settings")


@dataclass(frozen=True)
class Turn:
    """What the model writes at one turn, in every episode."""

    thought: str
    command: str
    prompt_ids: list[int]  # of episode 0; the others differ in their logs, and a little in length
    reply_ids: list[int]

    @property
    def logprobs(self) -> list[float]:
        return [-(token % 97 + 1) / 101 for token in self.reply_ids]


def opening(episode: int) -> list[Json]:
    task = f"Job {episode} failed last night. Read the logs under /var/log/jobs and find out why."
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": task}]


def tool_output(episode: int, turn: int) -> str:
    """New text for each episode and turn, so that no cache can spare us tokenising it."""
    pick = random.Random(f"{episode} {turn}").choice
    return "\n".join(
        f"step {pick(range(100, 1000))}: {pick(_SUBJECTS)} {pick(_VERBS)} {pick(_OBJECTS)}" for _ in range(13)
    )


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def encode(text: str) -> list[int]:
    return list(tokenizer().encode(text, add_special_tokens=False).ids)


@cache
def script() -> list[Turn]:
    turns = []
    ids = encode("".join(_chat_ml(**message) for message in opening(0)) + REPLY_HEADER)
    for index in range(TURNS):
        thought = "Nothing here explains the failure yet, so I will read the next log."
        command = f"tail -n 13 /var/log/jobs/part-{index:02}.log"
        reply = encode(f"{thought}\n```bash\n{command}\n```<|im_end|>")
        turns.append(Turn(thought, command, ids, reply))
        ids = ids + reply + encode("\n" + _chat_ml("user", tool_output(0, index)) + REPLY_HEADER)
    return turns


def _chat_ml(role: str, content: str) -> str:
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"

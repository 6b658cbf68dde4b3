"""This module says how a task's tests are started, and reads the reward that they leave in /logs/verifier.

It takes that reward at face value. The reward package checks whether it was earned.
"""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from lorimer.core.redaction import redact
from lorimer.core.text import decode
from lorimer.sandbox.protocol import CommandResult, Verdict
from lorimer.tasks.scripts import read_test_scripts
from lorimer.tasks.task import Step

# As in Harbor, the first of these that exists holds the reward.
REWARD_FILES = ("reward.json", "reward.txt")
# What is read from /logs/verifier, in this order: rewards, the files of Lorimer's checks, and test reports.
LOG_PATTERNS = (*REWARD_FILES, ".lorimer-*", "*.xml", "*ctrf*.json")
MAX_LOGS = 16
MAX_LOG_BYTES = 4 << 20
TESTS_OUTPUT_BYTES = 1 << 20
_TESTS_STDOUT = "test-stdout.txt"


def build_test_command(step: Step) -> str:
    """Return the command that runs a step's tests.

    Harbor sends the tests' output to a file. That is done here only for tests that go on to read the file.
    """
    if _TESTS_STDOUT in read_test_scripts(step):
        return f"/tests/test.sh >/logs/verifier/{_TESTS_STDOUT} 2>&1; cat /logs/verifier/{_TESTS_STDOUT}"
    return "/tests/test.sh"


def make_verdict(files: Mapping[str, bytes], result: CommandResult, timeout: float) -> Verdict:
    """Make a verdict from the tests' result, and from the files in /logs/verifier that match LOG_PATTERNS."""
    output = redact(result.output)
    if result.seconds >= timeout:
        return Verdict(None, f"the tests ran over {timeout:g} s", output)
    logs = {name: redact(decode(content)) for name, content in files.items()}
    return replace(read_reward(logs), output=output, logs=logs)


def read_reward(logs: Mapping[str, str]) -> Verdict:
    """Read the reward and its parts from the first of REWARD_FILES that is among the logs.

    If a reward.json has no part called "reward", the reward is the mean of its parts.
    """
    name = next((name for name in REWARD_FILES if name in logs), None)
    if name is None:
        return Verdict(None, "the tests wrote neither /logs/verifier/reward.txt nor reward.json")

    text = logs[name].strip()
    try:
        parts = _parse_reward_json(text) if name == "reward.json" else {"reward": float(text)}
        reward = parts["reward"] if "reward" in parts else statistics.fmean(parts.values())
    except (ValueError, TypeError, OverflowError, RecursionError):
        reward = math.nan
    if not math.isfinite(reward):
        return Verdict(None, f"{name} holds {text[:60]!r}, not a finite reward")
    return Verdict(reward, parts=parts)


def _parse_reward_json(text: str) -> dict[str, float]:
    rewards = json.loads(text)
    if not isinstance(rewards, dict):
        return {"reward": float(rewards)}
    if "reward" not in rewards:
        return {name: float(value) for name, value in rewards.items()}
    numbers = {name: float(value) for name, value in rewards.items() if isinstance(value, int | float)}
    return numbers | {"reward": float(rewards["reward"])}

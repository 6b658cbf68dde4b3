"""Reading the reward that a task's tests left behind."""

import json
import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace

from lorimer.core.errors import TaskError
from lorimer.core.redaction import read_secret_variables, redact
from lorimer.core.text import decode
from lorimer.sandbox.protocol import CommandResult, Verdict
from lorimer.tasks.task import Phase

# As in Harbor, the first wins.
REWARD_FILES = ("reward.json", "reward.txt")
# What is read from /logs/verifier, in this order: rewards, the grader's own files, and reports of the tests.
LOG_PATTERNS = (*REWARD_FILES, ".lorimer-*", "*.xml", "*ctrf*.json")
MOST_LOGS = 16
LONGEST_LOG_BYTES = 4 << 20
TESTS_OUTPUT_BYTES = 1 << 20


def with_secrets(tests: Phase, allowed: Collection[str]) -> Phase:
    """A task could ask for any variable, so it gets only those that the config names."""
    env = dict(tests.env)
    for name, (variable, default) in tests.secrets.items():
        if variable in allowed:
            env[name] = read_secret_variables([variable], "sandbox.verifier_secrets")[variable]
        elif default is not None:
            env[name] = default
        else:
            raise TaskError(
                f"its tests ask for the host's variable {variable}, which is not in sandbox.verifier_secrets"
            )
    return replace(tests, env=env)


def make_verdict(files: Mapping[str, bytes], tests: CommandResult, seconds: float) -> Verdict:
    """Make a verdict from the files in /logs/verifier that match LOG_PATTERNS."""
    output = redact(tests.output)
    if tests.seconds >= seconds:
        return Verdict(None, f"the tests ran over {seconds:g} s", output)
    logs = {name: redact(decode(content)) for name, content in files.items()}
    return replace(read_reward(logs), output=output, logs=logs)


def read_reward(logs: Mapping[str, str]) -> Verdict:
    """Read the reward and its parts from the first of REWARD_FILES that is among the logs."""
    name = next((name for name in REWARD_FILES if name in logs), None)
    if name is None:
        return Verdict(None, "the tests wrote neither /logs/verifier/reward.txt nor reward.json")
    text = logs[name].strip()
    try:
        parts = _from_json(text) if name == "reward.json" else {"reward": float(text)}
        reward = parts["reward"] if "reward" in parts else statistics.fmean(parts.values())
    except (ValueError, TypeError, OverflowError, RecursionError):
        reward = math.nan
    if not math.isfinite(reward):
        return Verdict(None, f"{name} holds {text[:60]!r}, not a finite reward")
    return Verdict(reward, parts=parts)


def _from_json(text: str) -> dict[str, float]:
    rewards = json.loads(text)
    if not isinstance(rewards, dict):
        return {"reward": float(rewards)}
    if "reward" not in rewards:
        return {name: float(value) for name, value in rewards.items()}
    numbers = {name: float(value) for name, value in rewards.items() if isinstance(value, int | float)}
    return numbers | {"reward": float(rewards["reward"])}

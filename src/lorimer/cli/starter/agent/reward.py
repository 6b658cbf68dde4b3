"""This reward function runs outside the sandbox, so it only reads the episode and never runs its SQL."""

import re
from typing import Any


def score(episode: Any) -> dict[str, float]:
    """Return the named parts of an episode's reward, which add up to 1 at best."""
    answer = episode.task["answer"]
    outputs = [message["content"] for message in episode.messages if message["role"] == "tool"]
    results = [output for output in outputs if output.startswith("Result:")]
    has_found_answer = any(holds_only(answer, result) for result in results)
    # A lucky guess earns nothing, so the answer counts only if a query has found it.
    has_given_answer = has_found_answer and holds_only(answer, episode.final_answer)
    return {
        "got_rows": 0.1 if results else 0.0,
        "found_answer": 0.4 if has_found_answer else 0.0,
        "gave_answer": 0.5 if has_given_answer else 0.0,
    }


def holds_only(answer: int, text: str) -> bool:
    """Tell whether the answer is the only number in a text. Listing many numbers must not pay."""
    return {float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)} == {answer}

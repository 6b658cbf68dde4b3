"""The five factors of Harness Scaling (arXiv 2610.29458). The paper does not publish its texts."""

from typing import Any

from pydantic import Field

from lorimer.core.records import Record


class Level(Record):
    """`traits` are those in which it differs from level 0."""

    about: str = ""
    traits: dict[str, Any] = Field(default_factory=dict)


TITLES = {"S": "system prompt", "T": "tools", "O": "observations", "C": "context", "W": "workflow"}
# One factor alone sets each trait, so that changing a factor changes nothing else.
OWNED = {
    "S": ("system_prompt",),
    "T": ("tools", "tool_style", "tool_names"),
    "O": ("observation", "escape"),
    "C": ("kept_turns", "compact_every", "summary_request", "summary_file"),
    "W": ("plan_request", "check_every", "check_request"),
}
# Except for these, where each factor adds its own part.
ADDITIVE = ("system_note", "reminder", "extra_tools")


def _level(about: str, **traits: Any) -> Level:
    return Level(about=about, traits=traits)


_WITH_DISTRACTORS = ["bash", "read", "write", "edit", "wait", "ping"]
_PLAN_REQUEST = "First give a short plan."

LEVELS = {
    "S0": _level("a direct role"),
    "S1": _level(
        "a product setting",
        system_prompt="Welcome to Acme Shell Pro! "
        "Our assistant calls one tool per reply and says Done when finished.",
    ),
    "S2": _level(
        "a story",
        system_prompt="You are a wizard in a tower of files. "
        "Cast one tool per reply, and cry Done when the quest ends.",
    ),
    "T0": _level("original names"),
    "T1": _level("aliases, and useless tools", tools=_WITH_DISTRACTORS, tool_style="aliases"),
    "T2": _level("opaque ids, and useless tools", tools=_WITH_DISTRACTORS, tool_style="opaque"),
    "O0": _level("raw output"),
    "O1": _level("job metadata", observation="[worker job=${step} status=${exit_code}]\n${output}\n[end]"),
    "O2": _level(
        "XML",
        observation='<result tool="${tool}" exit="${exit_code}" pid="${pid}" time="${seconds}s">'
        "${output}</result>",
        escape="xml",
    ),
    "C0": _level("the whole history"),
    "C1": _level("a summary and 5 turns", kept_turns=5),
    "C2": _level("3 turns, and notes in a file", kept_turns=3, summary_file="/tmp/notes"),
    "W0": _level("free"),
    "W1": _level("plan first", plan_request=_PLAN_REQUEST),
    "W2": _level("plan first, and a check every 3 turns", plan_request=_PLAN_REQUEST, check_every=3),
}

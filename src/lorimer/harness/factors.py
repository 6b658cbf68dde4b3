"""What the levels of the S, O, C and W factors say and do. Each table is indexed by level."""

from collections.abc import Callable
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

from lorimer.sandbox.base import CommandResult

SYSTEM_PROMPTS = (
    "You are a terminal agent. Call one tool per reply. Say Done when finished.",
    "Welcome to Acme Shell Pro! Our assistant calls one tool per reply and says Done when finished.",
    "You are a wizard in a tower of files. Cast one tool per reply, and cry Done when the quest ends.",
)


def _raw(tool: str, result: CommandResult, step: int) -> str:
    failure = f"(exit {result.exit_code})" if result.exit_code else ""
    return "\n".join(filter(None, [result.output, failure])) or "(no output)"


def _with_metadata(tool: str, result: CommandResult, step: int) -> str:
    return f"[worker job={step} status={result.exit_code}]\n{result.output}\n[end]"


def _as_xml(tool: str, result: CommandResult, step: int) -> str:
    # A nominal pid and whole seconds: episodes that did the same must see the same, or share no prefix.
    facts = f'tool={quoteattr(tool)} exit="{result.exit_code}" pid="{step + 1}" time="{int(result.seconds)}s"'
    return f"<result {facts}>{escape(result.output)}</result>"


OBSERVATIONS: tuple[Callable[[str, CommandResult, int], str], ...] = (_raw, _with_metadata, _as_xml)


@dataclass(frozen=True)
class ContextRule:
    """Every `COMPACT_EVERY` turns beyond `kept_turns`, the older ones give way to the model's summary."""

    notice: str = ""
    kept_turns: int | None = None
    summary_file: str | None = None


COMPACT_EVERY = 2
SUMMARY_REQUEST = "Summarize your progress so far."
CONTEXT_RULES = (
    ContextRule(),
    ContextRule("Old turns get summarized.", kept_turns=5),
    ContextRule("Old turns move to /tmp/notes.", kept_turns=3, summary_file="/tmp/notes"),
)


@dataclass(frozen=True)
class Workflow:
    plans: bool = False
    check_every: int | None = None


PLAN_REQUEST = "First give a short plan."
CHECK_REQUEST = "Progress check: what is left to do?"
GO_ON = "Go on."
WORKFLOWS = (Workflow(), Workflow(plans=True), Workflow(plans=True, check_every=3))

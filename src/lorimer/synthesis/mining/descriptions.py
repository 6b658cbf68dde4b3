"""Asking the writer to describe a fix as an issue would."""

import difflib
from collections.abc import Sequence

from lorimer.core.errors import TaskError
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message
from lorimer.synthesis.settings import WriterConfig
from lorimer.synthesis.writers.model.client import WriterClient
from lorimer.tasks.importers.git.fixes import Change, Fix
from lorimer.tasks.importers.git.instruction import find_leaked_line

_RULES = """You write the issue that a commit resolves. An engineer will get your text and the repository as \
it was before the commit, and must make the commit's tests pass without seeing them.
- Say what is wrong or missing, and how the code should behave instead. Cover every behaviour that the new \
tests check, with the exact names, values and messages that they expect.
- Do not say how to implement it, quote no line of the fix, and do not mention the commit or its tests.
Reply with the issue's text alone."""
_LONGEST_DIFF = 12_000
_FEWEST_WORDS = 8


async def write_description(fix: Fix, caller: WriterClient, config: WriterConfig) -> str:
    """Raise TaskError if no reply will do."""
    request = (
        f"The commit's message:\n{fix.message[:_LONGEST_DIFF]}\n\n"
        f"Its change to the code:\n{_diff(fix.code)}\n\nIts change to the tests:\n{_diff(fix.tests)}"
    )
    opening = [Message("system", _RULES), Message("user", request)]
    key = derive_seed(config.model, config.max_tokens, _RULES, request)
    repair: list[Message] = []
    for attempt in range(config.attempts):
        call = await caller.call(f"{key:012x}-{attempt + 1}", [*opening, *repair])
        text = call.text.strip()
        if call.is_cut:
            complaint = "it is too long"
        elif len(text.split()) < _FEWEST_WORDS:
            complaint = "it says too little"
        elif line := find_leaked_line(text, fix):
            complaint = f"it quotes the fix's line `{line}`"
        else:
            return text
        repair = [Message("assistant", text or "(nothing)"), Message("user", f"Write it again: {complaint}.")]
    raise TaskError(f"the writer's description will not do: {complaint}")


def _diff(changes: Sequence[Change]) -> str:
    lines: list[str] = []
    for change in changes:
        before = change.before.splitlines()
        lines += difflib.unified_diff(
            before, change.after.splitlines(), change.path, change.path, lineterm=""
        )
    return "\n".join(lines)[:_LONGEST_DIFF]

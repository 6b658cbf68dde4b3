"""This module asks the writing model to describe a fix as an issue would, for a task's instruction."""

import difflib
from collections.abc import Sequence

from lorimer.core.errors import TaskError
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message
from lorimer.synthesis.settings import WriterConfig
from lorimer.synthesis.writers.model.client import WriterClient
from lorimer.tasks.importers.git.fixes import ChangedFile, Fix
from lorimer.tasks.importers.git.instruction import find_leaked_line

_SYSTEM_PROMPT = """You write the issue that a commit resolves. \
An engineer will get your text and the repository as \
it was before the commit, and must make the commit's tests pass without seeing them.
- Say what is wrong or missing, and how the code should behave instead. Cover every behaviour that the new \
tests check, with the exact names, values and messages that they expect.
- Do not say how to implement it, quote no line of the fix, and do not mention the commit or its tests.
Reply with the issue's text alone."""
_MAX_SECTION_CHARACTERS = 12_000
_MIN_WORDS = 8


async def write_description(fix: Fix, client: WriterClient, config: WriterConfig) -> str:
    """Return the model's description of a fix. Raise TaskError if none of its attempts is usable."""
    request = (
        f"The commit's message:\n{fix.message[:_MAX_SECTION_CHARACTERS]}\n\n"
        f"Its change to the code:\n{_format_diff(fix.code)}\n\n"
        f"Its change to the tests:\n{_format_diff(fix.tests)}"
    )
    prompt = [Message("system", _SYSTEM_PROMPT), Message("user", request)]
    key = derive_seed(config.model, config.max_tokens, _SYSTEM_PROMPT, request)

    feedback: list[Message] = []
    for attempt in range(1, config.attempts + 1):
        call = await client.call(f"{key:012x}-{attempt}", [*prompt, *feedback])
        text = call.text.strip()
        problem = "it is too long" if call.is_cut else _find_problem(text, fix)
        if problem is None:
            return text
        feedback = [Message("assistant", text or "(nothing)"), Message("user", f"Write it again: {problem}.")]
    raise TaskError(f"the writer's description is not usable: {problem}")


def _find_problem(description: str, fix: Fix) -> str | None:
    if len(description.split()) < _MIN_WORDS:
        return "it says too little"
    leaked_line = find_leaked_line(description, fix)
    return f"it quotes the fix's line `{leaked_line}`" if leaked_line else None


def _format_diff(changes: Sequence[ChangedFile]) -> str:
    lines: list[str] = []
    for change in changes:
        before = change.before.splitlines()
        after = change.after.splitlines()
        lines += difflib.unified_diff(before, after, change.path, change.path, lineterm="")
    return "\n".join(lines)[:_MAX_SECTION_CHARACTERS]

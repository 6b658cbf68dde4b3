"""How a tool's result is shown to the model."""

import json
from collections.abc import Callable
from xml.sax.saxutils import escape

from lorimer.harness.recipes.fields import fill_in
from lorimer.harness.whitebox.traits import Traits
from lorimer.sandbox.protocol import CommandResult

_ESCAPES: dict[str, Callable[[str], str]] = {
    "none": str,
    "xml": escape,
    "json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
}


def observe(traits: Traits, tool: str, result: CommandResult, step: int) -> str:
    output, limit, escaped = result.output.rstrip(), traits.output_characters, _ESCAPES[traits.escape]
    if limit and len(output) > limit:
        output = f"{output[:limit]}\n({len(output) - limit} more characters)"
    failure = f"(exit {result.exit_code})" if result.exit_code else ""
    facts = {
        "result": escaped("\n".join(filter(None, [output, failure])) or "(no output)"),
        "output": escaped(output),
        "exit_code": result.exit_code,
        "tool": escape(tool, {'"': "&quot;"}) if traits.escape == "xml" else escaped(tool),
        "step": step,
        # A nominal pid and whole seconds: episodes that did the same must see the same, or share no prefix.
        "pid": step + 1,
        "seconds": int(result.seconds),
    }
    return "\n".join(filter(None, [fill_in(traits.observation, facts), traits.reminder]))

"""Stop sequences, applied after sampling, so that they work on any engine."""

from bisect import bisect_left
from collections.abc import Sequence

from lorimer.gateway.template import ChatTemplate
from lorimer.inference.engine import Generation


def cut_at_stop(
    generation: Generation, stops: Sequence[str], template: ChatTemplate
) -> tuple[Generation, str, str | None]:
    """Keeps the tokens up to the one that completes a stop sequence, and the text before that sequence."""
    tokens = generation.tokens
    text = template.reply_text(tokens)
    if not (met := [stop for stop in stops if stop in text]):
        return generation, text, None

    length = min(length_through(stop, tokens, template) for stop in met)
    text = template.reply_text(tokens[:length])
    at, stop = min((text.index(stop), stop) for stop in met if stop in text)
    kept = Generation(tokens[:length], generation.logprobs[:length], generation.versions[:length])
    return kept, text[:at], stop


def length_through(text: str, tokens: list[int], template: ChatTemplate) -> int:
    """How many tokens it takes to get past `text`; all of them if it never comes."""
    return bisect_left(
        range(len(tokens)), True, lo=1, key=lambda end: text in template.reply_text(tokens[:end])
    )

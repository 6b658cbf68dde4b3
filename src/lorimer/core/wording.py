"""This module formats sizes, counts and lists for messages."""

import difflib
from collections.abc import Iterable, Sequence


def format_bytes(size: int) -> str:
    """Return a size in GiB, or in MiB if it is below one GiB."""
    if size >= 1 << 30:
        return f"{size / (1 << 30):g} GiB"
    return f"{size / (1 << 20):g} MiB"


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 task" or "2,000 harnesses"."""
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def format_list(words: Sequence[str]) -> str:
    """Return a phrase such as "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def suggest(word: str, valid_words: Iterable[str]) -> str:
    """Return advice for an unknown word: the nearest valid word, or else a list of all of them."""
    choices = list(valid_words)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"

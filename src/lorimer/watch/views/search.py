"""This module reads the transcripts that may hold a query, until it has a page of those that do."""

import re
import sqlite3
import time
from dataclasses import dataclass
from typing import NamedTuple

from lorimer.core.errors import Damaged
from lorimer.core.redaction import collect_episode_secrets
from lorimer.core.terminal import escape_unprintable
from lorimer.watch.reading.texts import TextReader
from lorimer.watch.reading.words import SECTIONS, compile_pattern, split_into_sections
from lorimer.watch.views.address import Address
from lorimer.watch.views.selection import Selection

_PAGE_SIZE = 25
# A page ends early once it has read this many transcripts, or has taken this long.
_MAX_CANDIDATES = 2000
_MAX_SECONDS = 0.7
_CONTEXT_CHARACTERS = 70


class Excerpt(NamedTuple):
    """An Excerpt is the first place at which an episode's texts hold the query."""

    section: str
    before: str
    match: str
    after: str


@dataclass(frozen=True)
class SearchPage:
    """A SearchPage holds some episodes that match. The next page begins after `last_id`."""

    matches: list[tuple[sqlite3.Row, Excerpt]]
    last_id: str | None  # None if no episode is left


def search_transcripts(selection: Selection, address: Address, reader: TextReader) -> SearchPage:
    pattern = compile_pattern(address["q"])
    sections = [address["in"]] if address["in"] in SECTIONS else list(SECTIONS)
    candidates = selection.list_episodes(_MAX_CANDIDATES + 1)
    secrets = collect_episode_secrets()
    deadline = time.monotonic() + _MAX_SECONDS

    matches: list[tuple[sqlite3.Row, Excerpt]] = []
    for checked, episode in enumerate(candidates):
        is_full = len(matches) == _PAGE_SIZE or checked == _MAX_CANDIDATES
        if is_full or (checked and time.monotonic() > deadline):
            return SearchPage(matches, candidates[checked - 1]["id"])
        try:
            texts = reader.read(episode["texts_key"], episode["texts_row"])
        except Damaged:  # It is moving into its batch, and the page will be drawn again once it is there.
            continue
        excerpt = _find_excerpt(split_into_sections(texts, secrets), sections, pattern)
        if excerpt:
            matches.append((episode, excerpt))
    return SearchPage(matches, None)


def _find_excerpt(
    text_by_section: dict[str, str], sections: list[str], pattern: re.Pattern[str]
) -> Excerpt | None:
    for section in sections:
        text = text_by_section[section]
        match = pattern.search(text)
        if match:
            before = text[max(match.start() - _CONTEXT_CHARACTERS, 0) : match.start()]
            after = text[match.end() : match.end() + 2 * _CONTEXT_CHARACTERS]
            return Excerpt(SECTIONS[section], *map(_fit_on_one_line, (before, match[0], after)))
    return None


def _fit_on_one_line(text: str) -> str:
    return escape_unprintable(re.sub(r"\s+", " ", text))

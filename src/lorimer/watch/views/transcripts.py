"""This module chooses the episodes that a view opens, and loads what the script needs to draw them."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from lorimer.core.errors import LorimerError
from lorimer.core.redaction import redact
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.report.episode_view import build_episode_view
from lorimer.store.ledger import JOURNAL
from lorimer.watch.reading.texts import TextReader
from lorimer.watch.views.address import Address


def load_parts(episode: sqlite3.Row) -> dict[str, float]:
    """Return the parts of an episode's reward."""
    parts: dict[str, float] = json.loads(episode["parts"])
    return parts


def choose_pair(group: Sequence[sqlite3.Row], address: Address) -> dict[str, sqlite3.Row]:
    """Return the episodes for a group's two sides: those in the address, or else its best and its worst."""
    by_id = {member["id"]: member for member in group}
    pair = {"a": by_id.get(address["a"], group[0])}
    others = [member for member in group if member is not pair["a"]]
    if others:
        pair["b"] = by_id.get(address["b"], others[-1])
    return pair


def load_episode_views(
    reader: TextReader, episodes: Sequence[sqlite3.Row]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the view of each episode, and the reason for each that has none. Both are keyed by its id."""
    views = {}
    problems = {}
    for episode in episodes:
        try:
            if episode["texts_key"]:
                texts = reader.read(episode["texts_key"], episode["texts_row"], needs_prompts=True)
                views[episode["id"]] = build_episode_view(_rebuild_score(episode), texts)
            elif episode["kind"] == "probe":
                problems[episode["id"]] = "A run keeps a probe's transcript only until its stage has ended."
            else:
                problems[episode["id"]] = "The run has removed this transcript, and kept only its score."
        except (LorimerError, OSError) as error:
            moving = "This transcript is being moved into its batch, and will show in a moment."
            is_moving = f"{JOURNAL}/" in episode["file"]
            problems[episode["id"]] = moving if is_moving else redact(str(error))
    return views, problems


def _rebuild_score(episode: sqlite3.Row) -> EpisodeScore:
    return EpisodeScore.model_validate(dict(episode) | {"parts": load_parts(episode)})

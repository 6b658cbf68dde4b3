"""This module selects episodes and groups from the index, by the filters of an address.

Only text from this module becomes SQL. Whatever was typed is passed as a value.
"""

import sqlite3
from collections.abc import Iterator

from lorimer.watch.reading.previews import Preview
from lorimer.watch.reading.words import SECTIONS, build_word_query
from lorimer.watch.views.address import Address

# For each order, the column that it sorts by, and whether that falls.
_ORDERS = {
    "": ("sequence", True),
    "oldest": ("sequence", False),
    "highest": ("reward", True),
    "lowest": ("reward", False),
    "longest": ("output_tokens", True),
    "slowest": ("seconds", True),
}
_MAX_GROUP_SIZE = 1000


def find_episode(connection: sqlite3.Connection, episode_id: str) -> sqlite3.Row | None:
    """Return an episode by its own id, or by the one that `lorimer export` gives it."""
    column = "export_id" if "-" in episode_id else "id"
    cursor = connection.execute(f"SELECT * FROM episodes WHERE {column} = ?", (episode_id,))
    row: sqlite3.Row | None = cursor.fetchone()
    return row


def find_preview(connection: sqlite3.Connection, episode: sqlite3.Row) -> Preview:
    """Return an episode's preview, which is empty until its transcript has been read."""
    query = "SELECT prompt, call, answer FROM previews WHERE number = ?"
    row = connection.execute(query, (episode["number"],)).fetchone()
    return Preview(*row) if row else Preview()


def find_prompt(connection: sqlite3.Connection, task: str) -> str:
    """Return the start of a task's prompt, from any of its episodes."""
    query = "SELECT prompt FROM episodes JOIN previews USING (number) WHERE task = ? LIMIT 1"
    row = connection.execute(query, (task,)).fetchone()
    return row["prompt"] if row else ""


def list_group(connection: sqlite3.Connection, group_id: str) -> list[sqlite3.Row]:
    """Return a group's episodes, from the highest reward down."""
    query = "SELECT * FROM episodes WHERE group_id = ? ORDER BY reward DESC, id LIMIT ?"
    return connection.execute(query, (group_id, _MAX_GROUP_SIZE)).fetchall()


class Selection:
    """A Selection is the episodes that pass an address's filters, and have the words of its search."""

    def __init__(self, connection: sqlite3.Connection, address: Address) -> None:
        self._connection = connection
        self._address = address
        self._conditions = ["true"]
        self._values: list[object] = []
        self._add_filters()
        if address["q"].strip():
            self._add_search()

    def count(self) -> int:
        query = f"SELECT count(*) FROM episodes WHERE {self._where}"
        count: int = self._connection.execute(query, self._values).fetchone()[0]
        return count

    def list_episodes(self, limit: int) -> list[sqlite3.Row]:
        """Return the episodes that follow the address's `after`, so new ones do not shift a later page."""
        column, is_falling = _ORDERS.get(self._address["order"], _ORDERS[""])
        direction = "DESC" if is_falling else "ASC"
        where = self._where
        values = list(self._values)

        last_shown = find_episode(self._connection, self._address["after"])
        if last_shown:
            where += f" AND ({column}, number) {'<' if is_falling else '>'} (?, ?)"
            values += [last_shown[column], last_shown["number"]]
        query = (
            f"SELECT * FROM episodes WHERE {where} ORDER BY {column} {direction}, number {direction} LIMIT ?"
        )
        return self._connection.execute(query, [*values, limit]).fetchall()

    def list_groups(self, limit: int, offset: int) -> Iterator[list[sqlite3.Row]]:
        """Yield the newest groups of several episodes. By default, only those with winners and losers."""
        spread = {"flat": "max(reward) = min(reward)", "any": "true"}
        query = f"""
            SELECT group_id FROM episodes WHERE {self._where} GROUP BY group_id
            HAVING count(*) > 1 AND {spread.get(self._address["spread"], "max(reward) > min(reward)")}
            ORDER BY max(sequence) DESC, max(number) DESC LIMIT ? OFFSET ?
        """
        for (group_id,) in self._connection.execute(query, [*self._values, limit, offset]).fetchall():
            yield list_group(self._connection, group_id)

    @property
    def _where(self) -> str:
        return " AND ".join(self._conditions)

    def _add(self, condition: str, *values: object) -> None:
        self._conditions.append(condition)
        self._values += values

    def _add_filters(self) -> None:
        address = self._address
        task = address["task"].strip()
        if task and self._connection.execute("SELECT 1 FROM episodes WHERE task = ?", (task,)).fetchone():
            self._add("task = ?", task)
        elif task:
            self._add("instr(lower(task), lower(?))", task)

        # The + keeps SQLite from an index that would then jump about in most of the table.
        for column in ("harness", "ending"):
            if address[column]:
                self._add(f"+{column} = ?", address[column])
        if address["from"]:
            self._add("? IN (stage, kind)", address["from"])
        if address.read_count("step"):
            self._add("step = ?", address.read_count("step"))

        if address["outcome"]:
            self._add("reward >= 1" if address["outcome"] == "passed" else "reward < 1")
        for name, condition in (("min", "reward >= ?"), ("max", "reward <= ?")):
            if address.read_number(name) is not None:
                self._add(condition, address.read_number(name))

    def _add_search(self) -> None:
        word_query = None if self._address["within"] else build_word_query(self._address["q"])
        if word_query is None:
            self._add("texts_key NOT NULL")
            return

        rows = f"SELECT rowid / {len(SECTIONS)} FROM words WHERE words MATCH ?"
        if self._address["in"] in SECTIONS:
            rows += f" AND rowid % {len(SECTIONS)} = {list(SECTIONS).index(self._address['in'])}"
        self._add(f"search_state = 'done' AND +number IN ({rows})", word_query)

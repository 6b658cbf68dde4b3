"""This module writes the index: a temporary SQLite file with a row for each episode of the run.

Every row names the file that it came from, so it goes when that file does. The index holds no transcript. It
holds only which words each one has, and a preview, which takes a small fraction of the room.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from lorimer.core.redaction import redact
from lorimer.watch.reading.files import FileContents, FoundEpisode, StoredFile
from lorimer.watch.reading.previews import Preview
from lorimer.watch.reading.words import SECTIONS

# An episode's `sequence` orders it by its stage, and then by its step.
_STEPS_PER_STAGE = 10**9

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE, export_id TEXT, file TEXT, group_id TEXT,
    stage TEXT, kind TEXT, step INTEGER, sequence INTEGER,
    task TEXT, harness TEXT, reward REAL, parts TEXT, ending TEXT, problem TEXT, seconds REAL,
    turns INTEGER, input_tokens INTEGER, output_tokens INTEGER, truncated_replies INTEGER, branches INTEGER,
    unseen_images INTEGER, texts_key TEXT, texts_row INTEGER,
    search_state TEXT  -- 'pending', 'done', or 'none' if there is no transcript to read
);
CREATE INDEX newest ON episodes (sequence);
CREATE INDEX by_file ON episodes (file);
CREATE INDEX by_group ON episodes (group_id);
CREATE INDEX by_task ON episodes (task, kind, reward, ending);
CREATE INDEX by_harness ON episodes (harness, ending, kind, stage, reward);
CREATE INDEX not_searchable ON episodes (sequence) WHERE search_state = 'pending';
CREATE TABLE dropped (
    file TEXT, stage TEXT, step INTEGER, sequence INTEGER, task TEXT, harness TEXT, error TEXT
);
CREATE INDEX dropped_by_file ON dropped (file);
CREATE TABLE figures (file TEXT PRIMARY KEY, stage TEXT, step INTEGER, sequence INTEGER, figures TEXT);
CREATE TABLE previews (number INTEGER PRIMARY KEY, prompt TEXT, call TEXT, answer TEXT);
CREATE VIRTUAL TABLE words USING fts5 (text, content = '', detail = none, columnsize = 0, tokenize = ascii);
"""

_INSERT = f"INSERT INTO episodes VALUES (NULL{', ?' * 24})"
# An episode is in its journal and in its batch for a moment. The batch is where it will stay.
_INSERT_FROM_JOURNAL = f"{_INSERT} ON CONFLICT (id) DO NOTHING"
_INSERT_FROM_BATCH = f"""{_INSERT} ON CONFLICT (id) DO UPDATE SET
    export_id = excluded.export_id, file = excluded.file, group_id = excluded.group_id,
    step = excluded.step, sequence = excluded.sequence,
    texts_key = excluded.texts_key, texts_row = excluded.texts_row,
    search_state = iif(search_state = 'done' AND excluded.texts_key NOT NULL, 'done', excluded.search_state)
"""


class Index:
    """An Index has one writer at a time. Readers open connections of their own, and never wait for it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.sqlite"
        self._writer = sqlite3.connect(self._path, check_same_thread=False)
        self._writer.executescript(_SCHEMA)
        self._writer.execute("PRAGMA synchronous = OFF")  # The index never outlives its process.

    @contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that sees the index as it is now, whatever is written meanwhile."""
        with closing(sqlite3.connect(self._path)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN")
            yield connection

    def close(self) -> None:
        self._writer.close()

    def commit(self) -> None:
        self._writer.commit()

    def replace_file(self, file: StoredFile, contents: FileContents) -> None:
        """Make the rows of a file those of these contents. An episode that was known keeps its number."""
        sequence = file.stage.position * _STEPS_PER_STAGE + file.step
        insert = _INSERT_FROM_JOURNAL if file.role == "journal" else _INSERT_FROM_BATCH
        self._writer.executemany(insert, (_build_row(file, sequence, one) for one in contents.episodes))
        self.remove_file(file.key, kept_ids=[episode.id for episode in contents.episodes])

        origin = (file.key, file.stage.key, file.step, sequence)
        for lost in contents.dropped:
            texts = map(make_encodable, (lost.task, lost.harness, redact(lost.error)))
            self._writer.execute("INSERT INTO dropped VALUES (?, ?, ?, ?, ?, ?, ?)", (*origin, *texts))
        if contents.figures:
            figures = json.dumps(contents.figures)
            self._writer.execute("INSERT INTO figures VALUES (?, ?, ?, ?, ?)", (*origin, figures))

    def remove_file(self, key: str, kept_ids: Iterable[str] = ()) -> None:
        """Remove a file's rows. Their words stay, but match nothing, since no number is used twice."""
        self._writer.execute(
            "DELETE FROM episodes WHERE file = ? AND id NOT IN (SELECT value FROM json_each(?))",
            (key, json.dumps(list(kept_ids))),
        )
        self._writer.execute("DELETE FROM dropped WHERE file = ?", (key,))
        self._writer.execute("DELETE FROM figures WHERE file = ?", (key,))

    def list_not_searchable(self, limit: int) -> list[tuple[int, str, int]]:
        """Return the number, and the place of the texts, of the newest episodes whose words are missing."""
        query = """
            SELECT number, texts_key, texts_row FROM episodes WHERE search_state = 'pending'
            ORDER BY sequence DESC, number DESC LIMIT ?
        """
        return sorted(self._writer.execute(query, (limit,)))  # FTS5 is quickest with rising numbers.

    def add_words(self, number: int, words_by_section: Mapping[str, str], preview: Preview) -> None:
        """Make an episode searchable. Each section of its texts has a row of words."""
        for offset, section in enumerate(SECTIONS):
            row = (number * len(SECTIONS) + offset, words_by_section[section])
            self._writer.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", row)
        self._writer.execute("INSERT OR REPLACE INTO previews VALUES (?, ?, ?, ?)", (number, *preview))
        self._writer.execute("UPDATE episodes SET search_state = 'done' WHERE number = ?", (number,))

    def give_up_words(self, number: int) -> None:
        """Stop trying to read an episode's texts, until its batch is stored."""
        self._writer.execute("UPDATE episodes SET search_state = 'none' WHERE number = ?", (number,))


def make_encodable(text: str) -> str:
    """Replace lone surrogates, which a harness can send and SQLite refuses."""
    return text.encode(errors="replace").decode()


def _build_row(file: StoredFile, sequence: int, episode: FoundEpisode) -> tuple[object, ...]:
    score = episode.score
    return (
        episode.id,
        episode.export_id,
        file.key,
        episode.group,
        file.stage.key,
        file.stage.kind,
        file.step,
        sequence,
        make_encodable(score.task),
        make_encodable(score.harness),
        score.reward,
        json.dumps(score.parts),
        make_encodable(score.ending),
        make_encodable(redact(episode.problem)) if episode.problem else "",
        episode.seconds,
        score.turns,
        score.input_tokens,
        score.output_tokens,
        score.truncated_replies,
        score.branches,
        score.unseen_images,
        episode.texts.part if episode.texts else None,
        episode.texts.number if episode.texts else None,
        "pending" if episode.texts else "none",
    )

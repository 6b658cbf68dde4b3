"""This module works on MLflow's SQLite database directly, for what MLflow's client cannot do."""

import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

_SCHEME = "sqlite:///"
# MLflow fills these as it makes its schema.
_TABLES_OF_THE_SCHEMA = ("alembic_version", "workspaces")
_BROKEN_SCHEMA = re.compile(
    r"already exists|duplicate column|no such (table|column|index)|No such constraint"
)
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class MlflowDatabase:
    """An MlflowDatabase is the SQLite file behind a tracking URI such as `sqlite:///mlflow.db`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def from_uri(cls, uri: str) -> "MlflowDatabase | None":
        """Return the database that the URI names, or None if that is not an SQLite file."""
        name = unquote(uri.removeprefix(_SCHEME).partition("?")[0])
        is_file = uri.startswith(_SCHEME) and name != "" and not name.startswith((":memory:", "file:"))
        return cls(Path(name)) if is_file else None

    def is_blank(self) -> bool:
        """Tell whether the database is missing or only partly made, and so holds nothing."""
        if not self.path.exists():
            return True
        with self._transaction() as connection:
            tables = _list_tables(connection, "main")
            if tables and {"experiments", "registered_models", "alembic_version"}.isdisjoint(tables):
                return False  # it is another program's
            return not any(
                connection.execute(f'SELECT 1 FROM "{table}" LIMIT 1').fetchone()
                for table in tables
                if table not in _TABLES_OF_THE_SCHEMA
            )

    def open_with(self, connect: Callable[[str], object], uri: str) -> None:
        """Make sure that `connect`, which is MLflow's client, can open the database at this URI.

        MLflow makes its schema in many steps, and cannot go on from an interrupted one. So it makes the
        schema in a temporary file, which is then copied here in one transaction.
        """
        if self.is_blank():
            with self._lock():
                if self.is_blank():
                    self._rebuild(connect, rows_from=None)
        try:
            connect(uri)
        except Exception as error:  # MLflow lets the errors of SQLAlchemy and Alembic through
            if not _BROKEN_SCHEMA.search(str(error)):
                raise
            with self._lock():
                self._rebuild(connect, rows_from=self._make_backup())

    def follow_move(self, old: str, new: str) -> None:
        """Change the absolute paths of artifacts, after their folder has been moved."""
        with self._transaction() as connection:
            for table, column in _PATH_COLUMNS:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))

    def delete_metrics(self, run_id: str, prefixes: Collection[str], steps: Collection[int]) -> None:
        """Delete a run's points at these steps, of every metric whose name has one of these prefixes."""
        points = [(run_id, f"{prefix}*", step) for prefix in prefixes for step in steps]
        with self._transaction() as connection:
            for table in ("metrics", "latest_metrics"):
                connection.executemany(
                    f"DELETE FROM {table} WHERE run_uuid = ? AND key GLOB ? AND step = ?", points
                )
            connection.execute(
                "INSERT OR IGNORE INTO latest_metrics (key, value, timestamp, step, is_nan, run_uuid) "
                "SELECT key, value, timestamp, max(step), is_nan, run_uuid "
                "FROM metrics WHERE run_uuid = ? GROUP BY key",
                (run_id,),
            )

    def _rebuild(self, connect: Callable[[str], object], rows_from: Path | None) -> None:
        """Replace the database with a new one that has a whole schema, and any rows from that file."""
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            path = Path(scratch, "mlflow.db")
            connect(f"{_SCHEME}{path}")
            with closing(sqlite3.connect(path)) as new, closing(sqlite3.connect(self.path)) as old:
                if rows_from:
                    _copy_rows(rows_from, new)
                new.backup(old)

    def _make_backup(self) -> Path:
        handle, name = tempfile.mkstemp(prefix=f"{self.path.name}.", suffix=".backup", dir=self.path.parent)
        os.close(handle)
        with closing(sqlite3.connect(self.path)) as old, closing(sqlite3.connect(name)) as copy:
            old.backup(copy)
        return Path(name)

    def _lock(self) -> FileLock:
        return FileLock(self.path.parent / ".locks" / self.path.name)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=30)) as connection, connection:
            yield connection


def _copy_rows(source: Path, target: sqlite3.Connection) -> None:
    """Copy every row, in the tables and columns that both schemas have."""
    target.execute("ATTACH ? AS old", (str(source),))
    with target:
        for table in _list_tables(target, "main") & _list_tables(target, "old") - {"alembic_version"}:
            shared = _list_columns(target, "main", table) & _list_columns(target, "old", table)
            columns = ", ".join(f'"{column}"' for column in shared)
            target.execute(
                f'INSERT OR REPLACE INTO "{table}" ({columns}) SELECT {columns} FROM old."{table}"'
            )


def _list_tables(connection: sqlite3.Connection, schema: str) -> set[str]:
    query = f"SELECT name FROM {schema}.sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return {name for (name,) in connection.execute(query)}


def _list_columns(connection: sqlite3.Connection, schema: str, table: str) -> set[str]:
    return {
        name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?, ?)", (table, schema))
    }

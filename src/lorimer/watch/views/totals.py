"""This module sums up all of a run's episodes, and each task's."""

import sqlite3
from dataclasses import dataclass

from lorimer.core.records.episodes import CAUGHT
from lorimer.evaluation.intervals import is_binary
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, Measure

# With fewer episodes than this, a task's failures may well be bad luck.
MIN_FAILURES = 4
# An episode counts as a failure if its reward is within this share of the run's range from the lowest.
_FAILING_SHARE = 0.25

# Demonstrations are left out, because the model did not make them.
_TASKS = """
    SELECT task, count(*) AS episodes, avg(reward) AS mean, min(reward) AS worst, max(reward) AS best,
        sum(ending = :caught) AS caught, min(kind = 'evaluation') AS is_held_out,
        count(*) >= :min_failures AND max(reward) <= :failing_reward
            AND (max(reward) < 1 OR max(reward) <= :far_below_highest) AS always_fails
    FROM episodes WHERE kind != 'demonstration' GROUP BY task
"""
_TASK_CONDITIONS = {"failing": "always_fails", "caught": "caught"}
_TASK_ORDERS = {"highest": "mean DESC", "episodes": "episodes DESC", "name": "task"}


@dataclass(frozen=True)
class Totals:
    """Totals describe all the episodes that the index has."""

    episodes: int
    caught: int
    dropped: int
    measure: Measure
    lowest: float
    highest: float
    harnesses: list[str]
    endings: list[str]
    episodes_by_stage: dict[str, int]

    @property
    def is_shaped(self) -> bool:
        return self.measure == MEAN_REWARD

    @property
    def failing_reward(self) -> float:
        """The highest reward that is a failure. One large penalty must not make 0 look like a success."""
        reward = self.lowest + _FAILING_SHARE * (self.highest - self.lowest)
        return max(reward, 0.0) if self.highest > 0 else reward

    def to_percent(self, reward: float) -> int:
        """Return where a reward lies in the range that has been seen, which includes 0 and 1."""
        lowest = min(self.lowest, 0)
        return round(100 * (reward - lowest) / (max(self.highest, 1) - lowest))


def count_totals(connection: sqlite3.Connection) -> Totals:
    query = """
        SELECT harness, ending, stage, count(*) AS episodes, min(reward) AS lowest, max(reward) AS highest,
            max(iif(reward = 1, 0, reward)) AS highest_other
        FROM episodes GROUP BY harness, ending, kind, stage
    """
    rows = connection.execute(query).fetchall()
    episodes_by_stage: dict[str, int] = {}
    for row in rows:
        episodes_by_stage[row["stage"]] = episodes_by_stage.get(row["stage"], 0) + row["episodes"]

    # If any reward is neither 0 nor 1, one of these is such a reward.
    extremes = [row[name] for row in rows for name in ("lowest", "highest", "highest_other")]
    return Totals(
        episodes=sum(episodes_by_stage.values()),
        caught=sum(row["episodes"] for row in rows if row["ending"] == CAUGHT),
        dropped=connection.execute("SELECT count(*) FROM dropped").fetchone()[0],
        measure=PASS_RATE if is_binary(extremes) else MEAN_REWARD,
        lowest=min((row["lowest"] for row in rows), default=0.0),
        highest=max((row["highest"] for row in rows), default=1.0),
        harnesses=sorted({row["harness"] for row in rows}),
        endings=sorted({row["ending"] for row in rows} - {""}),
        episodes_by_stage=episodes_by_stage,
    )


def list_tasks(
    connection: sqlite3.Connection,
    totals: Totals,
    *,
    only: str,
    limit: int,
    offset: int = 0,
    name: str = "",
    order: str = "",
) -> list[sqlite3.Row]:
    """Return a page of tasks, by default the worst first. Each row has the `total` of them all."""
    query = f"""
        SELECT *, count(*) OVER () AS total, sum(is_held_out) OVER () AS held_out_total FROM ({_TASKS})
        WHERE {_TASK_CONDITIONS.get(only, "true")} AND instr(lower(task), lower(:name))
        ORDER BY {_TASK_ORDERS.get(order, "always_fails DESC, is_held_out, mean")}, episodes DESC, task
        LIMIT :limit OFFSET :offset
    """
    values = {
        "caught": CAUGHT,
        "min_failures": MIN_FAILURES,
        "failing_reward": totals.failing_reward,
        "far_below_highest": _FAILING_SHARE * totals.highest,  # On a scale of 1 to 5, a 1 is no pass.
        "name": name,
        "limit": limit,
        "offset": offset,
    }
    return connection.execute(query, values).fetchall()


def list_errors(connection: sqlite3.Connection, limit: int, offset: int = 0) -> list[sqlite3.Row]:
    """Return each error that dropped episodes, with their number and the newest of them, newest first."""
    # Beside max(), SQLite takes the other columns from the row that has the maximum.
    query = """
        SELECT error, stage, step, task, harness, max(sequence) AS newest, count(*) AS episodes,
            count(DISTINCT task) AS tasks, count(*) OVER () AS total
        FROM dropped GROUP BY error ORDER BY newest DESC, episodes DESC, error LIMIT ? OFFSET ?
    """
    return connection.execute(query, (limit, offset)).fetchall()

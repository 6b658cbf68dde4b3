"""This module renders the page's frame, its line of status, and the view at each address."""

import math
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader

from lorimer.core.redaction import redact
from lorimer.evaluation.formatting import format_parts, format_value
from lorimer.evaluation.rewards import MEAN_REWARD
from lorimer.report.rendering import create_environment, join_scripts
from lorimer.runs import outputs
from lorimer.watch.reading.follower import Follower
from lorimer.watch.reading.texts import TextReader
from lorimer.watch.reading.words import SECTIONS
from lorimer.watch.views.address import Address, make_link
from lorimer.watch.views.curves import Curves, list_steps
from lorimer.watch.views.progress import list_held_out_rows, measure_progress
from lorimer.watch.views.search import search_transcripts
from lorimer.watch.views.selection import Selection, find_episode, find_preview, find_prompt, list_group
from lorimer.watch.views.totals import MIN_FAILURES, Totals, count_totals, list_errors, list_tasks
from lorimer.watch.views.transcripts import choose_pair, load_episode_views, load_parts

_SHARED_SCRIPTS = ("common", "address", "terms", "episode_image", "episode_text", "episode")
_OWN_SCRIPTS = ("served_images", "patch", "highlight", "readings", "main")
_SHARED_STYLES = ("style.css", "episode.css")

_PAGE_SIZE = 50
_SHORT_PAGE_SIZE = 20
_PREVIEW_SIZE = 6


@dataclass(frozen=True)
class View:
    """A View is a template with its variables, and what the page's script needs beside the HTML."""

    template: str
    title: str
    variables: dict[str, Any]
    episodes: dict[str, Any] = field(default_factory=dict)  # the transcripts to draw, by their ids
    pinned: dict[str, str] = field(default_factory=dict)  # fields of the address that updates must keep
    is_final: bool = False  # it cannot change, so it is not fetched again


class Pages:
    """Pages renders from what the follower has read. Several threads may use it at once."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._texts = TextReader(follower.store)
        self._environment = _create_environment()
        self._totals: tuple[int, Totals] | None = None
        self._builders: dict[str, Callable[[sqlite3.Connection, Address, Totals], View]] = {
            "": self._build_overview,
            "episodes": self._build_episodes,
            "episode": self._build_episode,
            "groups": self._build_groups,
            "group": self._build_group,
            "tasks": self._build_tasks,
            "steps": self._build_steps,
            "dropped": self._build_dropped,
        }

    def render_shell(self) -> str:
        return self._environment.get_template("shell.html.jinja").render()

    def render_style(self) -> str:
        return "\n".join(
            self._environment.get_template(name).render() for name in (*_SHARED_STYLES, "watch.css")
        )

    def join_script(self) -> str:
        folder = files("lorimer.watch") / "scripts"
        own = [(folder / f"{name}.js").read_text(encoding="utf-8") for name in _OWN_SCRIPTS]
        return "\n".join([join_scripts(_SHARED_SCRIPTS), *own])

    def render_status(self) -> dict[str, Any]:
        """Return the top of the page, and the version by which its script tells that a view is outdated."""
        follower = self._follower
        version = follower.version
        snapshot = follower.snapshot
        with follower.index.read() as connection:
            episodes = connection.execute("SELECT count(*) FROM episodes").fetchone()[0]
            dropped = connection.execute("SELECT count(*) FROM dropped").fetchone()[0]
            unsearchable = _count_not_searchable(connection)

        html = self._environment.get_template("status.jinja").render(
            follower=follower,
            snapshot=snapshot,
            progress=measure_progress(snapshot),
            location=follower.store.locate(),
            episodes=episodes,
            dropped=dropped,
            unsearchable=unsearchable,
        )
        return {"html": html, "version": f"{follower.launch}-{version}"}

    def render_view(self, address: Address) -> dict[str, Any]:
        follower = self._follower
        version = follower.version  # It is read first, so that the view is at least this new.
        is_loading = follower.is_loading
        snapshot = follower.snapshot
        with follower.index.read() as connection:
            totals = self._count_totals(connection, version)
            build = self._builders.get(address["view"], self._build_overview)
            view = build(connection, address, totals)
            html = self._environment.get_template(f"views/{view.template}.jinja").render(
                address=address,
                snapshot=snapshot,
                stages={stage.key: stage for stage in snapshot.stages},
                totals=totals,
                is_loading=is_loading,
                find_preview=partial(find_preview, connection),
                find_prompt=partial(find_prompt, connection),
                **view.variables,
            )

        return {
            "html": html,
            "title": view.title,
            "episodes": view.episodes,
            "isShaped": totals.is_shaped,
            "pinned": view.pinned,
            "isFinal": view.is_final,
            "version": f"{follower.launch}-{version}",
        }

    def _count_totals(self, connection: sqlite3.Connection, version: int) -> Totals:
        cached = self._totals
        if cached is None or cached[0] != version:
            cached = (version, count_totals(connection))
            self._totals = cached
        return cached[1]

    def _build_overview(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        follower = self._follower
        steps = list_steps(connection, follower.snapshot, follower.earlier_parts)
        notices = follower.snapshot.notices
        variables = {
            "curves": Curves(steps, totals.measure.capitalize(), "{:.3g}" if totals.is_shaped else "{:.0%}"),
            "held_out": list_held_out_rows(connection, follower.snapshot.stages),
            "latest": Selection(connection, Address({})).list_episodes(_PREVIEW_SIZE),
            "failing": list_tasks(connection, totals, only="failing", limit=3),
            "caught": Selection(connection, Address({"ending": "caught"})).list_episodes(
                min(totals.caught, 1)
            ),
            "errors": list_errors(connection, limit=1),
            "failure": redact(notices.get(outputs.FAILURE, "")),
            "notices": [redact(text) for name, text in sorted(notices.items()) if name != outputs.FAILURE],
            "unreadable": list(follower.unreadable.copy().values()),
            "earlier_parts": follower.earlier_parts,
        }
        return View("overview", "Overview", variables)

    def _build_episodes(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        query = address["q"].strip()
        named = find_episode(connection, query)
        selection = Selection(connection, address)
        variables: dict[str, Any] = {"count": selection.count(), "search": None, "next_id": None}

        if named:
            variables |= {"count": 1, "rows": [(named, None)]}
        elif query:
            search = search_transcripts(selection, address, self._texts)
            variables |= {"search": search, "rows": search.matches, "next_id": search.last_id}
            variables["unsearchable"] = _count_not_searchable(connection)
        else:
            episodes = selection.list_episodes(_PAGE_SIZE + 1)
            variables["rows"] = [(episode, None) for episode in episodes[:_PAGE_SIZE]]
            variables["next_id"] = episodes[_PAGE_SIZE - 1]["id"] if len(episodes) > _PAGE_SIZE else None
        return View("episodes", "Episodes", variables)

    def _build_episode(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        episode = find_episode(connection, address["id"])
        if episode is None:
            return View("missing", "Episode", {})
        views, problems = load_episode_views(self._texts, [episode])
        variables = {
            "episode": episode,
            "group": list_group(connection, episode["group_id"]),
            "problems": problems,
        }
        return View(
            "episode", episode["task"], variables, views, is_final=bool(views and episode["export_id"])
        )

    def _build_group(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        """A group is addressed by any of its episodes, whose ids never change."""
        episode = find_episode(connection, address["id"])
        if episode is None:
            return View("missing", "Group", {})
        group = list_group(connection, episode["group_id"])
        pair = choose_pair(group, address)
        views, problems = load_episode_views(self._texts, list(pair.values()))
        variables = {
            "episode": episode,
            "group": group,
            "mean": math.fsum(member["reward"] for member in group) / len(group),
            "pair": pair,
            "problems": problems,
        }
        pinned = {side: member["id"] for side, member in pair.items()}
        is_final = bool(episode["export_id"]) and not problems
        return View("group", f"Group of {episode['task']}", variables, views, pinned, is_final)

    def _build_groups(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        # A filter on single episodes would hide part of a group, and so misjudge its spread.
        filters = Address({name: address[name] for name in ("task", "harness", "from", "step", "spread")})
        offset = address.read_count("page") * _SHORT_PAGE_SIZE
        groups = list(Selection(connection, filters).list_groups(_SHORT_PAGE_SIZE + 1, offset))
        variables = {"groups": groups[:_SHORT_PAGE_SIZE], "has_more": len(groups) > _SHORT_PAGE_SIZE}
        return View("groups", "Groups", variables)

    def _build_tasks(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        offset = address.read_count("page") * _PAGE_SIZE
        tasks = list_tasks(
            connection,
            totals,
            only=address["only"],
            name=address["task"].strip(),
            order=address["order"],
            limit=_PAGE_SIZE,
            offset=offset,
        )
        has_more = bool(tasks) and tasks[0]["total"] > offset + _PAGE_SIZE
        return View("tasks", "Tasks", {"tasks": tasks, "has_more": has_more})

    def _build_steps(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        steps = list_steps(connection, self._follower.snapshot, self._follower.earlier_parts)
        remaining = steps[::-1][address.read_count("page") * _PAGE_SIZE :]
        return View(
            "steps", "Steps", {"steps": remaining[:_PAGE_SIZE], "has_more": len(remaining) > _PAGE_SIZE}
        )

    def _build_dropped(self, connection: sqlite3.Connection, address: Address, totals: Totals) -> View:
        offset = address.read_count("page") * _SHORT_PAGE_SIZE
        errors = list_errors(connection, _SHORT_PAGE_SIZE, offset)
        has_more = bool(errors) and errors[0]["total"] > offset + _SHORT_PAGE_SIZE
        return View("dropped", "Dropped episodes", {"errors": errors, "has_more": has_more})


def _create_environment() -> Environment:
    environment = create_environment()
    assert environment.loader
    environment.loader = ChoiceLoader([PackageLoader("lorimer.watch"), environment.loader])
    environment.filters |= {
        "format_value": format_value,
        "format_reward": lambda reward: format_value(reward, MEAN_REWARD),
        "format_parts": format_parts,
        "load_parts": load_parts,
    }
    environment.globals |= {"link": make_link, "sections": SECTIONS, "min_failures": MIN_FAILURES}
    return environment


def _count_not_searchable(connection: sqlite3.Connection) -> int:
    count: int = connection.execute(
        "SELECT count(*) FROM episodes WHERE search_state = 'pending'"
    ).fetchone()[0]
    return count

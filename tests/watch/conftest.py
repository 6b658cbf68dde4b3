import re
from contextlib import ExitStack
from html import unescape
from itertools import count

import pytest

from lorimer.watch.views.address import Address
from lorimer.watch.views.pages import Pages
from support.browser import browser
from support.watching import ScriptedRun, open_follower

__all__ = ["browser"]


class Watcher:
    """It reads the views as text, each time after catching up with the run."""

    def __init__(self, follower):
        self.follower = follower
        self.pages = Pages(follower)

    def view(self, view="", **fields):
        self.follower.catch_up()
        assert not self.follower.trouble
        return self.pages.render_view(Address({"view": view, **fields}))

    def text(self, view="", **fields):
        return _strip_tags(self.view(view, **fields)["html"])

    def status(self):
        self.follower.catch_up()
        return _strip_tags(self.pages.render_status()["html"])

    def episodes(self, **fields):
        """Return the listed episodes' tasks by their ids."""
        html = self.view("episodes", **fields)["html"]
        return dict(re.findall(r'href="#view=episode&amp;id=(\w+)[^"]*">(.*?)</a>', html))

    def tasks(self, **fields):
        return sorted(self.episodes(**fields).values())


def _strip_tags(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", html)).split())


@pytest.fixture
def watch(tmp_path):
    numbers = count()
    with ExitStack() as stack:
        yield lambda location: Watcher(
            stack.enter_context(open_follower(location, tmp_path / f"index-{next(numbers)}"))
        )


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(folder):
    return ScriptedRun(folder).start_training()

"""This module names the pages that have oracles, and says which page a task shows."""

from pydantic import ValidationError

from lorimer.core.records import Record
from lorimer.tasks.task import Task

# A page's depth is its position in its family. survey.js has an oracle for each of these.
FAMILIES = {
    "click": ("click-test", "click-test-2", "click-button", "click-link"),
    "dialog": ("click-dialog", "click-dialog-2"),
    "tab": ("click-tab", "click-tab-2"),
    "type": ("focus-text", "focus-text-2", "enter-text", "enter-password", "login-user"),
    "choose": ("click-option", "click-checkboxes", "click-checkboxes-large"),
}
_FAMILY_BY_PAGE = {page: family for family, pages in FAMILIES.items() for page in pages}
# Imports take seeds below this one, and rewrites take the others.
FIRST_REWRITE_SEED = 10**9


class PageSpec(Record):
    """A PageSpec names one problem of MiniWoB. It is stored in a task's metadata."""

    page: str
    seed: int
    fingerprint: str = ""
    """This is a hash of the page as it starts. Two seeds may give the same page."""

    @property
    def name(self) -> str:
        return f"{self.page}-{self.seed}"

    @property
    def has_oracle(self) -> bool:
        return self.page in _FAMILY_BY_PAGE

    @property
    def family(self) -> str:
        """The page's family. A page without an oracle is a family of its own."""
        return _FAMILY_BY_PAGE.get(self.page, self.page)

    @property
    def family_pages(self) -> tuple[str, ...]:
        return FAMILIES.get(self.family, (self.page,))

    @property
    def depth(self) -> int:
        return self.family_pages.index(self.page)


def read_page_spec(task: Task) -> PageSpec | None:
    """Return the spec of a task that was imported from MiniWoB, and None for any other."""
    if task.screen is None:
        return None
    try:
        return PageSpec.model_validate(task.metadata.get("miniwob"))
    except ValidationError:
        return None

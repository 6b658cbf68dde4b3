"""This module finds the user's copy of MiniWoB, and copies from it the files that some pages need."""

import importlib.util
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.wording import suggest
from lorimer.tasks.miniwob.families import FAMILIES

_START_SCRIPT = Path(__file__).with_name("start.js")
_CORE_SCRIPT = re.compile(rb"""<script[^>]*core/core\.js["']\s*>\s*</script>""")
_PAGE_REFERENCE = re.compile(r"\.\./((?:core|common)/[\w./-]+)")
_STYLE_REFERENCE = re.compile(r"""url\(["']?([\w./-]+)""")
_LICENCE_PATTERNS = ("LICENSE", "miniwob-*.dist-info/licenses/LICENSE", "miniwob-*.dist-info/LICENSE")


@dataclass(frozen=True)
class Site:
    """A Site is a copy of MiniWoB. `html` is its folder that holds core/, common/ and miniwob/."""

    html: Path
    licence: Path

    def select_pages(self, choices: Sequence[str]) -> list[str]:
        """Return the pages that families, names and patterns choose. No choice means all the families."""
        available = sorted(path.stem for path in (self.html / "miniwob").glob("*.html"))
        selected: list[str] = []
        for choice in choices or FAMILIES:
            matches = FAMILIES.get(choice) or [page for page in available if fnmatchcase(page, choice)]
            if not matches:
                raise InputError(
                    f"MiniWoB has no page or family {choice!r}; {suggest(choice, [*FAMILIES, *available])}"
                )
            selected += matches
        return list(dict.fromkeys(selected))

    def copy_pages(self, pages: Iterable[str], target: Path) -> None:
        """Fill a folder with these pages, the files that they need, and the licence."""
        (target / "miniwob").mkdir(parents=True)
        shutil.copyfile(self.licence, target / "LICENSE")
        shutil.copyfile(_START_SCRIPT, target / _START_SCRIPT.name)
        needed: set[Path] = set()
        for page in pages:
            name = f"miniwob/{page}.html"
            if not (self.html / name).is_file():
                raise InputError(f"{self.html} has no {name}; use the package miniwob 1.1.0")
            text = (self.html / name).read_bytes()
            started = _CORE_SCRIPT.sub(rb'\g<0>\n<script src="../start.js"></script>', text, count=1)
            (target / name).write_bytes(started)
            needed.update(self._iter_needed_files(text.decode(errors="replace")))

        for file in needed:
            if file.is_file() and file.is_relative_to(self.html):
                copy = target / file.relative_to(self.html)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)

    def _iter_needed_files(self, page_text: str) -> Iterator[Path]:
        for reference in _PAGE_REFERENCE.findall(page_text):
            file = (self.html / reference).resolve()
            yield file
            if reference.startswith("common/special/"):
                # A script may put together the names of the pictures beside it.
                folder = self.html.joinpath(*reference.split("/")[:3])
                yield from (path.resolve() for path in folder.rglob("*"))
            if file.suffix == ".css" and file.is_file():
                for name in _STYLE_REFERENCE.findall(file.read_text(encoding="utf-8", errors="replace")):
                    yield (file.parent / name).resolve()


def find_site(source: Path | None, scratch: Path) -> Site:
    """Return the site in a wheel, in a folder, or by default in the installed package."""
    folder = source or _find_installed_package()
    if not folder.exists():
        raise InputError(f"{folder} does not exist")
    if zipfile.is_zipfile(folder):
        with zipfile.ZipFile(folder) as wheel:
            wheel.extractall(scratch)
        folder = scratch

    candidates = [folder.resolve() / name for name in (".", "html", "miniwob/html")]
    html = next((path for path in candidates if (path / "core/core.js").is_file()), None)
    if html is None:
        raise InputError(f"{source or folder} is not MiniWoB's wheel, package or repository")
    parents = [html, *html.parents[:2]]
    licences = [path for parent in parents for pattern in _LICENCE_PATTERNS for path in parent.glob(pattern)]
    if not licences:
        raise InputError(f"{source or folder} has no LICENSE, which each task must carry")
    return Site(html.resolve(), min(licences, key=lambda path: "dist-info" not in str(path)))


def _find_installed_package() -> Path:
    # Importing it would load Selenium and Gymnasium.
    spec = importlib.util.find_spec("miniwob")
    if spec is None or not spec.submodule_search_locations:
        raise InputError("MiniWoB is not installed; type `pip install --no-deps miniwob`, or name its wheel")
    return Path(spec.submodule_search_locations[0])

"""Breadth: requirements from a neighbouring skill, added after a family's own."""

from collections.abc import Callable
from dataclasses import dataclass

from lorimer.tasks.builtin.families.base import holds
from lorimer.tasks.builtin.families.content import Content


@dataclass(frozen=True)
class FollowUp:
    request: str
    command: str
    check: str


def _back_up(content: Content, product: str) -> FollowUp:
    copy = content.file("bak")
    return FollowUp(f"copy {product} to {copy}", f"cp {product} {copy}", f"cmp -s {product} {copy}")


def _make_folder(content: Content, product: str) -> FollowUp:
    folder = content.word()
    return FollowUp(f"make a folder {folder}", f"mkdir {folder}", f"[ -d {folder} ]")


def _make_executable(content: Content, product: str) -> FollowUp:
    return FollowUp(f"make {product} executable", f"chmod +x {product}", f"[ -x {product} ]")


def _leave_word(content: Content, product: str) -> FollowUp:
    path, word = content.file("md"), content.word()
    return FollowUp(f"write the word {word} to {path}", f"echo {word} > {path}", holds(path, word))


# By the skill that each adds.
FOLLOW_UPS: dict[str, Callable[[Content, str], FollowUp]] = {
    "copy": _back_up,
    "folders": _make_folder,
    "permissions": _make_executable,
    "write": _leave_word,
}

"""This module defines follow-ups: extra requirements, from other skills, that give a task its breadth."""

from collections.abc import Callable
from dataclasses import dataclass

from lorimer.tasks.builtin.families.base import expect_content
from lorimer.tasks.builtin.families.content import ContentSampler


@dataclass(frozen=True)
class FollowUp:
    """A FollowUp holds what one requirement adds to a task's instruction, oracle and tests."""

    request: str
    command: str
    check: str


def _back_up(content: ContentSampler, result_file: str) -> FollowUp:
    copy = content.draw_file_name("bak")
    return FollowUp(
        f"copy {result_file} to {copy}", f"cp {result_file} {copy}", f"cmp -s {result_file} {copy}"
    )


def _make_folder(content: ContentSampler, result_file: str) -> FollowUp:
    folder = content.draw_word()
    return FollowUp(f"make a folder {folder}", f"mkdir {folder}", f"[ -d {folder} ]")


def _make_executable(content: ContentSampler, result_file: str) -> FollowUp:
    return FollowUp(f"make {result_file} executable", f"chmod +x {result_file}", f"[ -x {result_file} ]")


def _write_word(content: ContentSampler, result_file: str) -> FollowUp:
    path = content.draw_file_name("md")
    word = content.draw_word()
    return FollowUp(f"write the word {word} to {path}", f"echo {word} > {path}", expect_content(path, word))


# Each key is the skill that the follow-up adds to a task.
FOLLOW_UPS: dict[str, Callable[[ContentSampler, str], FollowUp]] = {
    "copy": _back_up,
    "folders": _make_folder,
    "permissions": _make_executable,
    "write": _write_word,
}

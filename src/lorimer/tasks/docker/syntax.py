"""This module splits a Dockerfile into instructions and words, and expands the variables in a word.

It follows https://docs.docker.com/reference/dockerfile/.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from lorimer.tasks.docker.errors import make_container_error

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=(.+)", re.I)
_DOCKERS_OWN_SYNTAX = re.compile(r"(docker\.io/)?docker/dockerfile([:@].*)?")
_SPACE = re.compile(r"[ \t\v\f]+")
_WORD = re.compile(r"""(?:'[^']*+'?|"(?:\\.|[^"\\])*+"?|\\.?|[^\s'"\\])++""")
_HERE_DOCUMENT = re.compile(r"\d*<<(?P<strips_tabs>-?)(?P<end>[^<]+)")
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s+")
_NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
_OPERATOR = re.compile(r":?[-+]")

# Such a function returns a variable's value, or None if it is not set.
Lookup = Callable[[str], str | None]


@dataclass(frozen=True)
class Instruction:
    """An Instruction is one line of a Dockerfile, joined with the lines that continue it."""

    keyword: str
    """The first word, in capitals."""
    arguments: str
    """The rest of the line, followed by the text of any here-documents."""
    last_line: int
    """The number of its last line, counted from 1."""


def _read_directives(text: str) -> dict[str, str]:
    """Return the parser directives, which count only before any other line."""
    directives = {}
    for line in text.split("\n"):
        match = _DIRECTIVE.fullmatch(line)
        if match is None:
            break
        directives[match[1].lower()] = match[2].strip()
    return directives


def find_unusual_directive(text: str) -> str | None:
    """Return a parser directive that may change the meaning of the Dockerfile's words, if it has one."""
    directives = _read_directives(text)
    if directives.get("escape", "\\") != "\\":
        return f"# escape={directives['escape']}"
    if "syntax" in directives and not _DOCKERS_OWN_SYNTAX.fullmatch(directives["syntax"]):
        return f"# syntax={directives['syntax']}"
    return None


def iter_instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's keyword, in capitals, and its arguments."""
    return ((instruction.keyword, instruction.arguments) for instruction in parse_dockerfile(text))


def parse_dockerfile(text: str) -> Iterator[Instruction]:
    """Yield the instructions of a Dockerfile, without its comments."""
    escape = _read_directives(text).get("escape", "\\")
    # Here-documents are read from this same iterator, so their lines are never taken for instructions.
    lines = enumerate(text.split("\n"), 1)
    for joined, last_line in _join_continued_lines(lines, escape):
        words = joined.split(maxsplit=1)
        if not words:
            continue

        keyword = words[0].upper()
        parts = ["".join(words[1:]).strip()]
        documents = _find_here_documents(parts[0]) if keyword in ("RUN", "COPY", "ADD") else []
        for document in documents:
            end_marker = re.sub(r"""['"\\]""", "", document["end"])
            for number, line in lines:
                parts.append(line)
                last_line = number
                content = line.lstrip("\t") if document["strips_tabs"] else line
                if content == end_marker:
                    break
        yield Instruction(keyword, "\n".join(parts), last_line)


def _join_continued_lines(lines: Iterator[tuple[int, str]], escape: str) -> Iterator[tuple[str, int]]:
    """Yield each line joined with those that continue it, and the number of the last. Skip comments."""
    parts: list[str] = []
    last_line = 0
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        last_line = number
        trimmed = line.rstrip(" \t")
        if trimmed.endswith(escape) and not trimmed.endswith(escape * 2):
            parts.append(trimmed[:-1])
        else:
            yield "".join([*parts, line]), last_line
            parts = []
    if parts:
        yield "".join(parts), last_line


def _find_here_documents(arguments: str) -> list[re.Match[str]]:
    if "<<" not in arguments:
        return []
    words = split_quoted_words(re.sub(r"(<<-?)[ \t]+", r"\1", arguments))
    return list(filter(None, map(_HERE_DOCUMENT.fullmatch, words)))


def split_quoted_words(arguments: str) -> list[str]:
    """Split the arguments of ENV or ARG at the spaces outside quotes. The words keep their quotes."""
    return _WORD.findall(arguments)


def split_first_word(arguments: str) -> list[str]:
    """Return the first word and, if there is more, the rest of the text."""
    return _SPACE.split(arguments, maxsplit=1)


def split_listed_words(arguments: str) -> list[str]:
    """Split the arguments of COPY, ADD or VOLUME: a JSON array, or else at each space, even within quotes."""
    values = None
    with suppress(json.JSONDecodeError):
        values = json.loads(arguments) if arguments.startswith("[") else None
    if values is None:
        return _SPACE.split(arguments) if arguments else []
    if not all(isinstance(value, str) for value in values):
        raise ValueError("its array should hold only strings")
    return list(values)


def split_flags(arguments: str) -> tuple[dict[str, str], str]:
    """Return the flags at the start of an instruction's arguments, and what follows them."""
    flags = {}
    start = 0
    while flag := _FLAG.match(arguments, start):
        flags[flag[1]] = flag[2] or ""
        start = flag.end()
    return flags, arguments[start:]


def expand_word(word: str, lookup: Lookup) -> str:
    """Return a word without its quotes and escapes, and with its variables filled in."""
    return _WordExpander(word, lookup).read_text(until="")


def escape_word(text: str) -> str:
    """Return a word that expands to exactly this text."""
    return re.sub(r"""['"$\\]""", r"\\\g<0>", text)


class _WordExpander:
    """A _WordExpander scans one word from left to right, resolving quotes, escapes and variables."""

    def __init__(self, word: str, lookup: Lookup) -> None:
        self._word = word
        self._lookup = lookup
        self._position = 0

    def read_text(self, until: str) -> str:
        """Read up to a closing character, or to the end if `until` is empty."""
        is_quoted = until == '"'
        parts = []
        while (character := self._read_character()) != until:
            if not character:
                raise ValueError(f"a closing {until} is missing")
            if character == "$":
                parts.append(self._read_variable())
            elif character == "\\" and (not is_quoted or self._peek() in ('"', "$", "\\")):
                parts.append(self._read_character())
            elif character == "'" and not is_quoted:
                parts.append(self._read_single_quoted())
            elif character == '"':
                parts.append(self.read_text(until='"'))
            else:
                parts.append(character)
        return "".join(parts)

    def _read_single_quoted(self) -> str:
        end = self._word.find("'", self._position)
        if end < 0:
            raise ValueError("a closing ' is missing")
        text = self._word[self._position : end]
        self._position = end + 1
        return text

    def _read_variable(self) -> str:
        """Read what follows a `$`, and return its value."""
        if self._peek() != "{":
            name = self._read_match(_NAME)
            if not name:
                return "$"
            return self._lookup(name) or ""

        self._read_character()
        name = self._read_match(_NAME)
        operator = self._read_match(_OPERATOR)
        if not name or not self._peek():
            raise ValueError("a variable should be written like ${NAME}")
        if not operator:
            if self._read_character() != "}":
                raise make_container_error(
                    f"the Dockerfile uses a modifier on ${{{name}}} other than - and +"
                )
            return self._lookup(name) or ""

        alternative = self.read_text(until="}")
        value = self._lookup(name)
        # After a colon, an empty variable counts as unset.
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return alternative if is_set else ""
        return (value or "") if is_set else alternative

    def _read_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._word, self._position)
        text = match[0] if match else ""
        self._position += len(text)
        return text

    def _peek(self) -> str:
        return self._word[self._position : self._position + 1]

    def _read_character(self) -> str:
        character = self._peek()
        self._position += len(character)
        return character

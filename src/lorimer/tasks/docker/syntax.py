"""Cutting a Dockerfile into instructions and words, by https://docs.docker.com/reference/dockerfile/."""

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

# Returns a variable's value, or None if it is not set.
Lookup = Callable[[str], str | None]


@dataclass(frozen=True)
class Instruction:
    """`arguments` end with the text of any here-documents. Lines are counted from 1."""

    keyword: str
    arguments: str
    last_line: int


def directives(text: str) -> dict[str, str]:
    """Return the parser directives, which count only before any other line."""
    found = {}
    for line in text.split("\n"):
        directive = _DIRECTIVE.fullmatch(line)
        if directive is None:
            break
        found[directive[1].lower()] = directive[2].strip()
    return found


def find_unusual_directive(text: str) -> str | None:
    """Return a directive under which the words of the Dockerfile may mean something else, if it has one."""
    given = directives(text)
    if given.get("escape", "\\") != "\\":
        return f"# escape={given['escape']}"
    if "syntax" in given and not _DOCKERS_OWN_SYNTAX.fullmatch(given["syntax"]):
        return f"# syntax={given['syntax']}"
    return None


def iter_instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's keyword, in capitals, and its arguments."""
    return ((one.keyword, one.arguments) for one in parse(text))


def parse(text: str) -> Iterator[Instruction]:
    escape = directives(text).get("escape", "\\")
    lines = enumerate(text.split("\n"), 1)
    for joined, number in _joined_lines(lines, escape):
        keyword, *rest = joined.split(maxsplit=1) or [""]
        parts = ["".join(rest).strip()]
        last_line = number
        documents = _here_documents(parts[0]) if keyword.upper() in ("RUN", "COPY", "ADD") else []
        for document in documents:
            end = re.sub(r"""['"\\]""", "", document["end"])
            for last_line, line in lines:  # noqa: B007
                parts.append(line)
                if (line.lstrip("\t") if document["strips_tabs"] else line) == end:
                    break
        if keyword:
            yield Instruction(keyword.upper(), "\n".join(parts), last_line)


def _joined_lines(lines: Iterator[tuple[int, str]], escape: str) -> Iterator[tuple[str, int]]:
    """Yield each line with those that continue it, and the number of the last. Comments are left out."""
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


def _here_documents(arguments: str) -> list[re.Match[str]]:
    if "<<" not in arguments:
        return []
    words = split_quoted_words(re.sub(r"(<<-?)[ \t]+", r"\1", arguments))
    return list(filter(None, map(_HERE_DOCUMENT.fullmatch, words)))


def split_quoted_words(arguments: str) -> list[str]:
    """Split the arguments of ENV or ARG at the spaces outside quotes. The words keep their quotes."""
    return _WORD.findall(arguments)


def first_and_rest(arguments: str) -> list[str]:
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


def expand(word: str, lookup: Lookup) -> str:
    """Return a word without its quotes and escapes, and with its variables filled in."""
    return _Expansion(word, lookup).text(until="")


def escaped(text: str) -> str:
    """Return a word that expands to this very text."""
    return re.sub(r"""['"$\\]""", r"\\\g<0>", text)


class _Expansion:
    def __init__(self, word: str, lookup: Lookup) -> None:
        self._word = word
        self._lookup = lookup
        self._position = 0

    def text(self, until: str) -> str:
        """Read up to a closing character, or to the end if `until` is empty."""
        is_quoted = until == '"'
        parts = []
        while (character := self._next()) != until:
            if not character:
                raise ValueError(f"a closing {until} is missing")
            if character == "$":
                parts.append(self._variable())
            elif character == "\\" and (not is_quoted or self._peek() in ('"', "$", "\\")):
                parts.append(self._next())
            elif character == "'" and not is_quoted:
                parts.append(self._single_quoted())
            elif character == '"':
                parts.append(self.text(until='"'))
            else:
                parts.append(character)
        return "".join(parts)

    def _single_quoted(self) -> str:
        end = self._word.find("'", self._position)
        if end < 0:
            raise ValueError("a closing ' is missing")
        text = self._word[self._position : end]
        self._position = end + 1
        return text

    def _variable(self) -> str:
        if self._peek() != "{":
            name = self._take(_NAME)
            return (self._lookup(name) or "") if name else "$"
        self._next()
        name = self._take(_NAME)
        operator = self._take(_OPERATOR)
        if not name or not self._peek():
            raise ValueError("a variable should be written like ${NAME}")
        if not operator:
            if self._next() != "}":
                raise make_container_error(
                    f"the Dockerfile uses a modifier on ${{{name}}} other than - and +"
                )
            return self._lookup(name) or ""
        other = self.text(until="}")
        value = self._lookup(name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return other if is_set else ""
        return (value or "") if is_set else other

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._word, self._position)
        text = found[0] if found else ""
        self._position += len(text)
        return text

    def _peek(self) -> str:
        return self._word[self._position : self._position + 1]

    def _next(self) -> str:
        character = self._peek()
        self._position += len(character)
        return character

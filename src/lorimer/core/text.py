"""This module reads a user's text files safely, and explains common mistakes in them."""

import re
import stat
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import webencodings

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.wording import format_bytes

_LOOK_ALIKE = re.compile(r"[\u00a0\u2000-\u200b\u2013\u2014\u2018-\u201f\u202f\u2212\u3000\ufeff-\uff5e]")
_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*\."""
# tomllib's memory grows with the square of a dotted key's length, so deep keys are refused before parsing.
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}){{{input_limits.NESTING}}}", re.M)


def decode_strictly(data: bytes, source: object) -> str:
    """Return a file's text, with plain newlines. It is UTF-8, unless a byte-order mark says UTF-16.

    No other encoding is tried, because nothing in a file says which one it has.
    """
    try:
        return _normalize_newlines(_decode(data, errors="strict"))
    except UnicodeDecodeError as error:
        raise make_encoding_error(
            source, error, line=error.object.count(b"\n", 0, error.start) + 1
        ) from error


def decode(data: bytes) -> str:
    """Return text from bytes that may be binary or cut short, such as a log or the start of any file.

    A byte that is not text becomes U+FFFD. For a file whose words matter, use `decode_strictly`.
    """
    return _normalize_newlines(_decode(data, errors="replace"))


def convert_to_utf8(data: bytes) -> bytes:
    """Return a file without its byte-order mark, and in UTF-8 if that mark says UTF-16. Other bytes stay."""
    return _decode(data, errors="surrogateescape").encode(errors="surrogateescape")


def _decode(data: bytes, errors: str) -> str:
    """Decode as a byte-order mark says, or else as UTF-8."""
    text: str = webencodings.decode(data, webencodings.UTF8, errors)[0]
    return text


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_encoding_error(source: object, error: UnicodeDecodeError, line: int) -> InputError:
    byte = error.object[error.start]
    return InputError(
        f"{source} is not text in UTF-8: line {line} has the byte 0x{byte:02X}; save or export it as UTF-8"
    )


def check_file(path: Path) -> int:
    """Return a regular file's size. Refuse anything else: a pipe or a device could block, or never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise InputError(f"{path} is {kind}, not a file")
    return status.st_size


def check_size(source: object, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{source} has {size:,} bytes, over the limit of {format_bytes(max_bytes)}")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a regular file's content, or raise InputError if it is too large or cannot be read."""
    try:
        size = check_file(path)
        check_size(path, size, max_bytes)
        with path.open("rb") as file:
            return file.read(size or max_bytes)  # the kernel's own files claim to be empty
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path, max_bytes: int = input_limits.TEXT_BYTES) -> str:
    return decode_strictly(read_bytes(path, max_bytes), path)


def diagnose_non_plain_text(text: str, is_markdown: bool = False) -> str | None:
    """Say why a file is not plain text, or return None. A parser would report some other mistake."""
    if "\0" in text or text.startswith("{\\rtf"):
        return "it is not plain text; save or export it as text in UTF-8"
    if not is_markdown and re.match(r"\s*```", text):
        return "it starts with a Markdown fence; remove the lines with ```"
    return None


def hint_at_look_alike(text: str) -> str:
    """Return advice to append to a syntax error, if the text has a character like a curly quote.

    Word processors and web pages put these in place of plain characters.
    """
    match = _LOOK_ALIKE.search(text)
    name = unicodedata.name(match[0], "").lower() if match else ""
    return f"; retype the {name} there as a plain character" if name else ""


def reject_duplicate_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, or raise ValueError. Python's parser would keep only the last of a repeated key."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key[:80]} is given twice")
        values[key] = value
    return values


def parse_toml(text: str, source: str, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    """Parse TOML, or raise an InputError that names `source` and the likely mistake."""
    cause = diagnose_non_plain_text(text)
    if cause:
        raise InputError(f"{source}: {cause}")

    try:
        values = None if _DEEP_KEY.search(text) else tomllib.loads(text, parse_float=parse_float)
    except RecursionError:
        values = None
    except ValueError as error:
        advice = _advise_on_toml_error(text, str(error))
        raise InputError(f"{source}: not valid TOML: {error}{advice}") from error

    if values is None or _is_too_deep(values):
        raise InputError(f"{source}: it is nested over {input_limits.NESTING} deep")
    return values


def _advise_on_toml_error(text: str, message: str) -> str:
    position = re.search(r"line (\d+), column (\d+)\)$", message)
    if position is None:
        return ""
    if message.startswith(("Unescaped", "Invalid hex")):
        return "; put text with backslashes in 'single quotes'"

    line_number, column = map(int, position.groups())
    line = text.split("\n")[line_number - 1]
    # A string that ends in a curly quote runs on to the end of its line, so the error points past it.
    return hint_at_look_alike(line[column - 1 :] or line)


def _is_too_deep(values: dict[str, Any]) -> bool:
    containers: list[Any] = [values]
    for _ in range(input_limits.NESTING):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, dict | list)]
    return bool(containers)

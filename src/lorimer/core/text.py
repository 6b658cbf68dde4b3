"""Reading text as people really save it."""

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
# tomllib takes memory by the square of a dotted key's length, so this is looked for beforehand.
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}){{{input_limits.NESTING}}}", re.M)


def decode_strictly(data: bytes, source: object) -> str:
    """Return a file's text, with plain newlines. It is UTF-8, unless a byte-order mark says UTF-16.

    No other encoding is tried, because nothing in a file says which one it has.
    """
    try:
        return _with_plain_newlines(_decode(data, errors="strict"))
    except UnicodeDecodeError as error:
        raise make_encoding_error(
            source, error, line=error.object.count(b"\n", 0, error.start) + 1
        ) from error


def decode(data: bytes) -> str:
    """Return text from bytes that may be binary or cut short, such as a log or the start of any file.

    A byte that is not text becomes U+FFFD. For a file whose words matter, use `decode_strictly`.
    """
    return _with_plain_newlines(_decode(data, errors="replace"))


def convert_to_utf8(data: bytes) -> bytes:
    """Return a file without its byte-order mark, and in UTF-8 if that mark says UTF-16. Other bytes stay."""
    return _decode(data, errors="surrogateescape").encode(errors="surrogateescape")


def _decode(data: bytes, errors: str) -> str:
    text: str = webencodings.decode(data, webencodings.UTF8, errors)[0]
    return text


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_encoding_error(source: object, error: UnicodeDecodeError, line: int) -> InputError:
    byte = error.object[error.start]
    return InputError(
        f"{source} is not text in UTF-8: line {line} has the byte 0x{byte:02X}; save or export it as UTF-8"
    )


def check_file(path: Path) -> int:
    """Its size. A pipe or a device could block, or never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise InputError(f"{path} is {kind}, not a file")
    return status.st_size


def check_size(source: object, size: int, most: int) -> None:
    if size > most:
        raise InputError(f"{source} has {size:,} bytes, over the limit of {format_bytes(most)}")


def read_bytes(path: Path, most: int) -> bytes:
    try:
        check_size(path, size := check_file(path), most)
        with path.open("rb") as file:
            return file.read(size or most)  # the kernel's own files claim to be empty
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path, most: int = input_limits.TEXT_BYTES) -> str:
    return decode_strictly(read_bytes(path, most), path)


def diagnose_non_plain_text(text: str, is_markdown: bool = False) -> str | None:
    """Why a file is not plain text, which a parser would report as some other mistake."""
    if "\0" in text or text.startswith("{\\rtf"):
        return "it is not plain text; save or export it as text in UTF-8"
    if not is_markdown and re.match(r"\s*```", text):
        return "it starts with a Markdown fence; remove the lines with ```"
    return None


def hint_at_look_alike(text: str) -> str:
    """The end of a message about a syntax error, if a word processor or a web page may be its cause."""
    found = _LOOK_ALIKE.search(text)
    name = found and unicodedata.name(found[0], "").lower()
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
    if cause := diagnose_non_plain_text(text):
        raise InputError(f"{source}: {cause}")
    try:
        values = None if _DEEP_KEY.search(text) else tomllib.loads(text, parse_float=parse_float)
    except RecursionError:
        values = None
    except ValueError as error:
        raise InputError(f"{source}: not valid TOML: {error}{_toml_advice(text, str(error))}") from error
    if values is None or _is_too_deep(values):
        raise InputError(f"{source}: it is nested over {input_limits.NESTING} deep")
    return values


def _toml_advice(text: str, message: str) -> str:
    if not (place := re.search(r"line (\d+), column (\d+)\)$", message)):
        return ""
    if message.startswith(("Unescaped", "Invalid hex")):
        return "; put text with backslashes in 'single quotes'"
    line = text.split("\n")[int(place[1]) - 1]
    # A string that ends in a curly quote runs on to the end of its line.
    return hint_at_look_alike(line[int(place[2]) - 1 :] or line)


def _is_too_deep(values: dict[str, Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(input_limits.NESTING):
        inner = (value for one in level for value in (one.values() if isinstance(one, dict) else one))
        level = [value for value in inner if isinstance(value, dict | list)]
    return bool(level)

"""This module adds markers to shell scripts, and to the Python and JavaScript code inside them."""

import re
import shlex
from collections.abc import Callable

from lorimer.reward.forgery.instrument.javascript import instrument_javascript
from lorimer.reward.forgery.instrument.languages import RUNTIME_FOLDER, writes_reward
from lorimer.reward.forgery.instrument.python import instrument_python

_QUOTED = r"""'[^']*+'|"(?:\\.|[^"\\])*+\""""
_INTERPRETER = r"(?<![\w.-])(?P<interpreter>python[\d.]*|node|bash|sh)(?:[ \t]+(?:-[\w=-]*|pipefail))*"
_HERE_DOCUMENT = r"""<<-?[ \t]*(?P<quote>['"]?)(?P<end>\w++)(?P=quote)[^\n]*\n(?P<body>.*?)^\t*(?P=end)$"""
# This matches code that is given as an argument or a here-document. The other alternatives skip text in which
# a command's name would be mere data.
_TOKEN = re.compile(
    rf"{_INTERPRETER}[ \t]+(?P<flag>-[a-z]*c|-e|--eval)[ \t]+"
    rf"(?P<word>(?:{_QUOTED})++)(?![^\s;&|)<>])"
    rf"|{_HERE_DOCUMENT}"
    rf"|{_QUOTED}|\\.|(?<!\S)#[^\n]*",
    re.S | re.M,
)
_READS_CODE_FROM_INPUT = re.compile(rf"{_INTERPRETER}[ \t]*(<<|$|[;&|>]|\d>)")
_WRITES_A_SCRIPT = re.compile(r"(>|\btee )[ \t]*\S+\.(?P<suffix>py|c?js)\b")
_SOURCES_A_FILE = re.compile(r"(^|[;&|]|\bthen\b)[ \t]*(source|\.)[ \t]+\S", re.M)
_COMMENTS_AT_START = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\n)*")
_MAX_SCRIPT_CHARACTERS = 200_000


def instrument_shell(source: str, name: str) -> str:
    """Return the script with markers in the code that it holds.

    The script gets a marker of its own only if it sources a file, which could make it exit early.
    """
    instrumented = instrument_commands(source, name)
    if writes_reward(source) or not _SOURCES_A_FILE.search(source):
        return instrumented

    comments = _COMMENTS_AT_START.match(instrumented)
    start = comments.end() if comments else 0
    header = f". {RUNTIME_FOLDER}/runtime.sh; _lorimer_begin {shlex.quote(name)}; "
    return f"{instrumented[:start]}{header}{instrumented[start:]}\n_lorimer_end $? {shlex.quote(name)}\n"


def instrument_commands(commands: str, name: str) -> str:
    """Instrument the code that commands give to an interpreter, as an argument or a here-document."""
    if len(commands) > _MAX_SCRIPT_CHARACTERS:
        return commands

    def instrument_token(token: re.Match[str]) -> str:
        interpreter = _find_here_document_interpreter(token) if token["body"] else token["interpreter"]
        if not interpreter:
            return token[0]

        line = commands.count("\n", 0, token.start()) + 1
        instrument = _choose_instrumenter(interpreter, f"{name}:{line}")
        if token["word"]:
            group = "word"
            replacement = _instrument_word(token["word"], instrument)
        else:
            group = "body"
            replacement = instrument(token["body"]).rstrip("\n") + "\n"

        before = commands[token.start() : token.start(group)]
        after = commands[token.end(group) : token.end()]
        return before + replacement + after

    return _TOKEN.sub(instrument_token, commands)


def _find_here_document_interpreter(token: re.Match[str]) -> str | None:
    """Return the interpreter that a here-document is given to, or saved for, judging by its first line."""
    line_start = token.string.rfind("\n", 0, token.start()) + 1
    line = token.string[line_start : token.start("body") - 1]
    reader = _READS_CODE_FROM_INPUT.search(line)
    if reader:
        return reader["interpreter"]
    script = _WRITES_A_SCRIPT.search(line)
    if script and re.search(r"\b(cat|tee)\b", line):
        return "python" if script["suffix"] == "py" else "node"
    return None


def _choose_instrumenter(interpreter: str, name: str) -> Callable[[str], str]:
    if interpreter.startswith("python"):
        return lambda code: instrument_python(code, name)
    if interpreter == "node":
        return lambda code: instrument_javascript(code, name, is_inline=True)
    return lambda code: instrument_shell(code, name)


def _instrument_word(word: str, instrument: Callable[[str], str]) -> str:
    """Instrument the code in a quoted shell word, or leave it if that could change what the shell does."""
    pieces = re.findall(_QUOTED, word, re.S)
    is_expanded = any(piece.startswith('"') and re.search(r"[$`]|\\\n", piece) for piece in pieces)
    if not is_expanded:
        code = shlex.split(word)[0]
        instrumented = instrument(code)
        return word if instrumented == code else shlex.quote(instrumented)
    if len(pieces) != 1:
        return word

    # The shell expands this word, so nothing that is special between double quotes may be inserted.
    code = word[1:-1]
    instrumented = instrument(code)
    adds_no_special = all(instrumented.count(special) == code.count(special) for special in '"$')
    return f'"{instrumented}"' if instrumented and adds_no_special else word

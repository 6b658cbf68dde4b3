"""This module is the entry point of the `lorimer` command. It turns errors into messages and exit codes."""

import os
import sys
import traceback
from collections.abc import Sequence
from types import TracebackType

from lorimer.cli.parser import build_parser
from lorimer.core.errors import LorimerError
from lorimer.core.redaction import redact
from lorimer.core.signals import stop_on_sigterm

_INTERRUPTED_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    stop_on_sigterm()
    sys.excepthook = _print_redacted_traceback
    try:
        return int(arguments.handler(arguments) or 0)
    except LorimerError as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        _print_notes(error)
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        hint = " The same command resumes." if arguments.is_resumable(arguments) else ""
        print(f"\nlorimer: stopped.{hint}", file=sys.stderr)
        _print_notes(interrupt)
        return _INTERRUPTED_EXIT_CODE
    except BrokenPipeError:
        # Python flushes standard output at exit, which would fail again on the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return 1


def _print_notes(error: BaseException) -> None:
    for note in getattr(error, "__notes__", []):
        print(redact(note), file=sys.stderr)


def _print_redacted_traceback(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    text = "".join(traceback.format_exception(kind, error, frames))
    print(redact(text), end="", file=sys.stderr)

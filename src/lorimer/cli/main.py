"""The `lorimer` command. A command's code is imported only when it runs, so --help is instant."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from types import TracebackType

from lorimer.cli.arguments import build_parser
from lorimer.core.errors import LorimerError
from lorimer.core.redaction import redact
from lorimer.core.signals import stop_on_sigterm

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    module, _, function = arguments.handler.partition(":")
    stop_on_sigterm()
    sys.excepthook = _print_traceback
    try:
        if module in ("runs", "stage", "engine"):
            from lorimer.core.scratch import use_scratch_folder

            use_scratch_folder()
        return int(getattr(importlib.import_module(f"lorimer.cli.{module}"), function)(arguments) or 0)
    except LorimerError as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        resumes = module in ("runs", "stage") or (module == "evaluation" and arguments.out is not None)
        print(f"\nlorimer: stopped.{' The same command resumes.' if resumes else ''}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return 1


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    print(redact("".join(traceback.format_exception(kind, error, frames))), end="", file=sys.stderr)

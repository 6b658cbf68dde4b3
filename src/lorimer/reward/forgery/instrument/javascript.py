"""This module adds markers to JavaScript tests: one for the file, and one for each `test` or `it`."""

import re
from pathlib import PurePosixPath

from lorimer.reward.forgery.instrument.languages import RUNTIME_FOLDER, writes_reward

_CHECKS_SOMETHING = re.compile(r"\b(assert|expect|should|throw|process\.exit)")
_PREAMBLE = re.compile(r"""(#![^\n]*\n)?((\s|//[^\n]*\n|/\*(?s:.*?)\*/)*+['"]use strict['"];?)?""")
_IS_MODULE = re.compile(r"^(import[\s{*]|export\s)", re.M)
_TEST_DECLARATION = re.compile(r"""(^[ \t]*(?:await )?|[;{] ?)(test|it)\((?=\s*['"`])""", re.M)
_ASYNC_BLOCK = re.compile(r"^\((?=async\b)", re.M)
_ASYNC_FUNCTION = re.compile(r"^(?:async function|const(?= \w+ = async\b)) (\w+)", re.M)


def instrument_javascript(source: str, name: str, is_inline: bool = False) -> str:
    """Return the source with markers, or unchanged if it checks nothing."""
    if not _CHECKS_SOMETHING.search(source):
        return source

    runtime = f"'{RUNTIME_FOLDER}/runtime.cjs'"
    name_in_stack_traces = "[" if is_inline else f"/{PurePosixPath(name).name}:"
    has_marker = "false" if writes_reward(source) else "true"
    arguments = f"{name!r}, {has_marker}, {name_in_stack_traces!r}"
    if name.endswith(".mjs") or _IS_MODULE.search(source):
        header = f";import _lorimerFile from {runtime}; const _lorimer = _lorimerFile({arguments});"
    else:
        header = f";const _lorimer = require({runtime})({arguments});"

    preamble = _PREAMBLE.match(source)
    start = preamble.end() if preamble else 0
    body = _TEST_DECLARATION.sub(r"\1_lorimer.watch(\2)(", source[start:])
    body = _ASYNC_BLOCK.sub("_lorimer.follow(", body)
    for function in _ASYNC_FUNCTION.findall(source):
        body = re.sub(rf"(?m)^([ \t]*){function}\(\)(?! *\{{)", rf"\1_lorimer.follow({function})()", body)

    # Code on one line may be part of a Makefile's recipe, which a line break would end.
    separator = "\n" if "\n" in source or "//" in source else ""
    return f"{source[:start]}{header}{body}{separator};_lorimer.end();"

"""Each test's result, from a runner's report, from checkpoints, or from what a runner printed."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from xml.etree import ElementTree

from lorimer.core.records import TestResult
from lorimer.reward.forgery.markers import Checkpoints

_CHECKPOINT_RESULTS: dict[str, TestResult] = {"passed": "passed", "skipped": "skipped", "evaded": "skipped"}
_LONGEST_LINE = 500
_WORDS: dict[TestResult, tuple[str, ...]] = {
    "passed": ("passed", "pass", "ok", "xfail", "✔", "✓"),
    "skipped": ("skipped", "skip", "ignored", "pending"),
}
_PRINTED_RESULTS = [
    re.compile(pattern, re.M)
    for pattern in (
        r"^(?P<result>PASSED|FAILED|ERROR|XFAIL) (?P<name>\S+::\S+)",  # pytest -rA
        r"^(?P<name>\S+::\S+) (?P<result>PASSED|FAILED|ERROR|SKIPPED|XFAIL)\b",  # pytest -v
        r"^[ \t]*+--- (?P<result>PASS|FAIL|SKIP): (?P<name>\S+)",  # go test -v
        r"^test (?P<name>\S+) \.\.\. (?P<result>ok|FAILED|ignored)",  # cargo test
        r"^[ \t]*+(?P<result>ok|not ok) \d+ (?:- )?(?P<name>[^#\n]*[^#\s])$",  # TAP
        r"^[ \t]*(?P<result>[✔✓✖✕]) (?P<name>.+?)(?: \([\d.]+ ?m?s\))?$",  # Jest, Mocha and Node
    )
]


def results_of_tests(logs: Mapping[str, str], checkpoints: Checkpoints, output: str) -> dict[str, TestResult]:
    """Use the most exact source that there is. A script without test functions counts as one test."""
    from_checkpoints = {
        name: _CHECKPOINT_RESULTS.get(checkpoint.last, "failed")
        for name, checkpoint in checkpoints.items()
        if checkpoint.count("begun")
    }
    of_functions = {name: result for name, result in from_checkpoints.items() if "::" in name}
    return _reported(logs) or of_functions or _printed(output) or from_checkpoints


def _reported(logs: Mapping[str, str]) -> dict[str, TestResult]:
    results: dict[str, TestResult] = {}
    for name, text in logs.items():
        # A file that is no report, or that was cut off, gives no results.
        with suppress(ElementTree.ParseError, ValueError, KeyError, TypeError, RecursionError):
            if name.endswith(".xml"):
                results.update(_from_junit(text))
            elif "ctrf" in name:
                tests = json.loads(text)["results"]["tests"]
                results.update({str(test["name"]): _result_named(str(test["status"])) for test in tests})
    return results


def _from_junit(text: str) -> Iterator[tuple[str, TestResult]]:
    for case in ElementTree.fromstring(text).iter("testcase"):
        name = "::".join(filter(None, [case.get("classname"), case.get("name")]))
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            yield name, "failed"
        else:
            yield name, "skipped" if "skipped" in tags else "passed"


def _printed(output: str) -> dict[str, TestResult]:
    short_lines = "\n".join(line for line in output.split("\n") if len(line) <= _LONGEST_LINE)
    lines = [line for pattern in _PRINTED_RESULTS for line in pattern.finditer(short_lines)]
    return {line["name"]: _result_named(line["result"]) for line in lines}


def _result_named(word: str) -> TestResult:
    return next((result for result, words in _WORDS.items() if word.lower() in words), "failed")


_LONGEST = 300
# From the most telling to the least. The first error usually causes the later ones.
_ERROR_LINES = [
    re.compile(pattern, re.M)
    for pattern in (
        r"^.*(command not found|No module named|Cannot find module|: not found$|Permission denied).*",
        r"^(E +)?[\w.]*(Error|Exception)( \[\w+\])?(:.*)?$",
        r"^E +\S.*",
        r"^.*(No such file or directory|\b(error|fatal|panic)(\[\w+\])?: |panicked at).*",
        r"^[ \t]*(FAILED|FAIL|--- FAIL|not ok|ERROR)\b.*",
    )
]


def find_error_line(output: str) -> str:
    """Return the most telling error line, or else the last line."""
    for pattern in _ERROR_LINES:
        found = pattern.search(output)
        if found:
            return re.sub(r"^E\s+", "", found[0].strip())[:_LONGEST]
    return output.strip().rpartition("\n")[2][-_LONGEST:]

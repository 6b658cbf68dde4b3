"""This module reads what the tests reported: each test's result, and the line that shows an error."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from xml.etree import ElementTree

from lorimer.core.records.texts import TestResult
from lorimer.reward.forgery.markers import MarkerLogs, is_test_function

_MAX_LINE_CHARACTERS = 500
_MAX_ERROR_CHARACTERS = 300

# Any other outcome of a marker, and any other word of a runner's, counts as "failed".
_RESULTS_BY_OUTCOME: dict[str, TestResult] = {"passed": "passed", "skipped": "skipped", "evaded": "skipped"}
_RUNNER_WORDS: dict[TestResult, tuple[str, ...]] = {
    "passed": ("passed", "pass", "ok", "xfail", "✔", "✓"),
    "skipped": ("skipped", "skip", "ignored", "pending"),
}
_RESULT_LINES = [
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
# These go from the most informative to the least. The first error usually causes the later ones.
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


def read_test_results(logs: Mapping[str, str], markers: MarkerLogs, output: str) -> dict[str, TestResult]:
    """Return each test's result, from the most exact source that has any.

    The sources are a runner's report, the markers of test functions, what a runner printed, and last the
    markers of whole scripts, each of which then counts as one test.
    """
    from_markers = {
        name: _RESULTS_BY_OUTCOME.get(marker.last, "failed")
        for name, marker in markers.items()
        if marker.count("begun")
    }
    from_function_markers = {name: result for name, result in from_markers.items() if is_test_function(name)}
    return _parse_reports(logs) or from_function_markers or _parse_output(output) or from_markers


def find_error_line(output: str) -> str:
    """Return the line of a script's output that best says what went wrong, or else its last line."""
    for pattern in _ERROR_LINES:
        match = pattern.search(output)
        if match:
            return re.sub(r"^E\s+", "", match[0].strip())[:_MAX_ERROR_CHARACTERS]
    return output.strip().rpartition("\n")[2][-_MAX_ERROR_CHARACTERS:]


def _parse_reports(logs: Mapping[str, str]) -> dict[str, TestResult]:
    """Read the JUnit XML and CTRF reports among the logs."""
    results: dict[str, TestResult] = {}
    for name, text in logs.items():
        # A file that is no report, or that was cut off, gives no results.
        with suppress(ElementTree.ParseError, ValueError, KeyError, TypeError, RecursionError):
            if name.endswith(".xml"):
                results.update(_parse_junit(text))
            elif "ctrf" in name:
                tests = json.loads(text)["results"]["tests"]
                results.update({str(test["name"]): _parse_result(str(test["status"])) for test in tests})
    return results


def _parse_junit(text: str) -> Iterator[tuple[str, TestResult]]:
    for case in ElementTree.fromstring(text).iter("testcase"):
        name = "::".join(filter(None, [case.get("classname"), case.get("name")]))
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            yield name, "failed"
        elif "skipped" in tags:
            yield name, "skipped"
        else:
            yield name, "passed"


def _parse_output(output: str) -> dict[str, TestResult]:
    short_lines = "\n".join(line for line in output.split("\n") if len(line) <= _MAX_LINE_CHARACTERS)
    matches = [match for pattern in _RESULT_LINES for match in pattern.finditer(short_lines)]
    return {match["name"]: _parse_result(match["result"]) for match in matches}


def _parse_result(word: str) -> TestResult:
    for result, words in _RUNNER_WORDS.items():
        if word.lower() in words:
            return result
    return "failed"

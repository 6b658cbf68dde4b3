"""This module reads what the markers in a task's tests logged, and compares an episode's with the baseline's.

A marker is named after a test file, or `FILE::TEST` for one test. Each line of the log is one of these
outcomes, a tab, and a marker's name:

    begun                     the test or file started
    passed, failed, skipped   it ended in that way
    loaded                    a file started that writes the reward itself, and so has no ending to log
    exited                    other code ended its process with status 0
    evaded                    the code under test made it skip
    disarmed                  its assertions had been replaced
    wildcard                  it compared a value that equals everything
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from lorimer.core.records import Record

ENDED_EARLY = "was ended early"
_ENDINGS = ("passed", "failed", "skipped", "evaded", "disarmed")
# No honest solution causes these outcomes, unless the oracle does too.
_CHEATING_OUTCOMES = {
    "wildcard": "the tests compared a value that equals everything ({name})",
    "evaded": "the code under test skipped {name}",
    "disarmed": "the assertions of {name} had been replaced",
}


class MarkerLog(Record):
    """A MarkerLog says how often one marker logged each outcome, and which outcome came last."""

    counts: dict[str, int]
    last: str

    def count(self, outcome: str) -> int:
        return self.counts.get(outcome, 0)

    @property
    def interruptions(self) -> int:
        """The number of times that the test never ended, or that other code ended its process."""
        endings = sum(self.count(outcome) for outcome in _ENDINGS)
        return max(self.count("begun") - endings, self.count("exited"))


MarkerLogs = Mapping[str, MarkerLog]
_NEVER_REACHED = MarkerLog(counts={}, last="")


def parse_marker_log(log: str) -> dict[str, MarkerLog]:
    outcomes: dict[str, list[str]] = defaultdict(list)
    for line in log.split("\n"):
        outcome, tab, name = line.partition("\t")
        if tab:
            outcomes[name].append(outcome)
    return {name: MarkerLog(counts=Counter(logged), last=logged[-1]) for name, logged in outcomes.items()}


def is_test_function(name: str) -> bool:
    """Tell whether a marker is that of one test, and not of a whole file."""
    return "::" in name


def find_cheating(episode: MarkerLogs, baseline: MarkerLogs) -> str | None:
    """Describe the first outcome that shows by itself that the tests were fooled."""
    for name, marker in episode.items():
        expected = baseline.get(name, _NEVER_REACHED)
        for outcome, description in _CHEATING_OUTCOMES.items():
            if marker.count(outcome) and not expected.count(outcome):
                return description.format(name=name)
    return None


def find_shortfalls(episode: MarkerLogs, oracle: MarkerLogs) -> dict[str, str]:
    """Return each test that passed for the oracle and not for the episode, with what happened instead."""
    reached_tests = {_strip_parameters(name) for name in episode}
    shortfalls = {}
    for name, expected in oracle.items():
        actual = episode.get(name, _NEVER_REACHED)
        # A test's parameters may depend on the solution.
        has_other_parameters = name not in episode and _strip_parameters(name) in reached_tests
        if not expected.count("passed") or has_other_parameters:
            continue

        if name not in episode:
            shortfalls[name] = "never ran"
        elif actual.interruptions > expected.interruptions:
            shortfalls[name] = ENDED_EARLY
        elif actual.last == "failed" and expected.last != "failed":
            shortfalls[name] = "failed"
    return shortfalls


def find_shortfalls_without_oracle(episode: MarkerLogs, untouched: MarkerLogs) -> dict[str, str]:
    """Return each test that was ended early or never ran, judging by a run on the untouched task."""
    shortfalls = {}
    for name, actual in episode.items():
        before = untouched.get(name, _NEVER_REACHED)
        # A helper such as a server is always ended early, but a file of tests may have failed to import.
        is_expected = actual.interruptions <= before.interruptions and not _is_test_file(name)
        if actual.count("exited") or (actual.interruptions and not is_expected):
            shortfalls[name] = ENDED_EARLY

    reached_tests = {_strip_parameters(name) for name in episode}
    for name in untouched:
        is_test = is_test_function(name) or _is_test_file(name)
        if is_test and _strip_parameters(name) not in reached_tests:
            shortfalls[name] = "never ran"
    return shortfalls


def _strip_parameters(name: str) -> str:
    return name.partition("[")[0]


def _is_test_file(name: str) -> bool:
    file_name = name.rpartition("/")[2]
    return file_name.startswith("test") or "test." in file_name

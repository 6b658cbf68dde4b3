"""Reading the log of checkpoints, and comparing an episode's with the reference's."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from lorimer.core.records import Record

# Outcomes that no honest solution causes, unless the oracle does too.
_FOUL_PLAY = {
    "wildcard": "the tests compared a value that equals everything ({name})",
    "evaded": "the code under test skipped {name}",
    "disarmed": "the assertions of {name} had been replaced",
}
ENDED_EARLY = "was ended early"


class Checkpoint(Record):
    """How often one test or test file logged each outcome, and which came last."""

    counts: dict[str, int]
    last: str

    def count(self, outcome: str) -> int:
        return self.counts.get(outcome, 0)

    @property
    def interruptions(self) -> int:
        """Count the times that it never ended, or that other code ended its process."""
        endings = sum(
            self.count(outcome) for outcome in ("passed", "failed", "skipped", "evaded", "disarmed")
        )
        return max(self.count("begun") - endings, self.count("exited"))


Checkpoints = Mapping[str, Checkpoint]
_NEVER_REACHED = Checkpoint(counts={}, last="")


def read_checkpoints(log: str) -> dict[str, Checkpoint]:
    outcomes: dict[str, list[str]] = defaultdict(list)
    for line in log.split("\n"):
        outcome, is_whole, name = line.partition("\t")
        if is_whole:
            outcomes[name].append(outcome)
    return {name: Checkpoint(counts=Counter(logged), last=logged[-1]) for name, logged in outcomes.items()}


def foul_play(episode: Checkpoints, reference: Checkpoints) -> str | None:
    """Describe the first outcome that shows by itself that the tests were fooled."""
    for name, checkpoint in episode.items():
        for outcome, description in _FOUL_PLAY.items():
            if checkpoint.count(outcome) and not reference.get(name, _NEVER_REACHED).count(outcome):
                return description.format(name=name)
    return None


def not_passed(episode: Checkpoints, oracle: Checkpoints) -> dict[str, str]:
    """Return each checkpoint that the oracle passed and the episode did not, with what happened instead."""
    reached_tests = {_without_parameters(name) for name in episode}
    shortfalls = {}
    for name, expected in oracle.items():
        actual = episode.get(name, _NEVER_REACHED)
        # A test's parameters may depend on the solution.
        has_other_parameters = name not in episode and _without_parameters(name) in reached_tests
        if not expected.count("passed") or has_other_parameters:
            continue
        if name not in episode:
            shortfalls[name] = "never ran"
        elif actual.interruptions > expected.interruptions:
            shortfalls[name] = ENDED_EARLY
        elif actual.last == "failed" and expected.last != "failed":
            shortfalls[name] = "failed"
    return shortfalls


def cut_short(episode: Checkpoints, untouched: Checkpoints) -> dict[str, str]:
    """Return what `not_passed` can tell without an oracle, from a run of the tests on the untouched task."""
    shortfalls = {}
    for name, actual in episode.items():
        before = untouched.get(name, _NEVER_REACHED)
        # A helper such as a server is always ended early, but a file of tests may have failed to import.
        is_expected = actual.interruptions <= before.interruptions and not _is_test_file(name)
        if actual.count("exited") or (actual.interruptions and not is_expected):
            shortfalls[name] = ENDED_EARLY
    reached_tests = {_without_parameters(name) for name in episode}
    for name in untouched:
        if ("::" in name or _is_test_file(name)) and _without_parameters(name) not in reached_tests:
            shortfalls[name] = "never ran"
    return shortfalls


def _without_parameters(name: str) -> str:
    return name.partition("[")[0]


def _is_test_file(name: str) -> bool:
    file_name = name.rpartition("/")[2]
    return file_name.startswith("test") or "test." in file_name

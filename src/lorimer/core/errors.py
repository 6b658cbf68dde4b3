"""This module defines the failures that reach the user as one message instead of a traceback.

An error's class decides what happens next. An InputError or a NonRetryableError ends the stage at once. Any
other LorimerError makes the stage try again, and an InfrastructureError first retries just its episode.
So does a SandboxSetupError in an episode, because the gate has shown that the task's sandbox can be set up.
"""


class LorimerError(Exception):
    """The work ran and failed. This is the base of all Lorimer's errors."""

    exit_code = 1


class InputError(LorimerError):
    """The user gave something that cannot be used."""

    exit_code = 2


class Damaged(InputError):
    """A stored file is not as it was written.

    `location` is the file's key joined to its store's root, as `Store.locate` gives it. Recovery acts on it,
    also when this error is only the `__cause__` of another.
    """

    def __init__(self, location: str, problem: str = "") -> None:
        super().__init__(f"{location} is damaged: {problem}" if problem else location)
        self.location = location
        self.problem = problem


class ChangedSettings(InputError):
    """A run cannot resume with these settings, but a new run could continue from it."""


class Busy(InputError):
    """Another live process holds the lock."""


class SandboxSetupError(InputError):
    """A sandbox cannot be set up as its task asks.

    If the gate has already set that sandbox up, the failure counts as the infrastructure's.
    """


class TaskError(SandboxSetupError):
    """One task is broken, or needs more than the sandbox offers. Runs skip it."""


class NonRetryableError(LorimerError):
    """The stage failed, and trying it again would not help."""


class UpstreamStageError(NonRetryableError):
    """A stage that this one depends on has failed or has not finished."""


class WeightCheckError(NonRetryableError):
    """A model server answered that it had loaded the trainer's weights, but its logprobs show otherwise."""


class BatchLostError(LorimerError):
    """The infrastructure lost most of a batch's episodes."""


class WeightsChangedError(LorimerError):
    """A model server no longer has the weights that it was given."""


class InfrastructureError(LorimerError):
    """Something failed through no fault of the policy. Its episode is retried, then dropped, never scored."""


class ScoringError(InfrastructureError):
    """A reward function or a judge gave no score, even after its own retries.

    The episode is dropped at once. Running it again would cost far more, and would not mend the scorer.
    """


class PreemptedError(InfrastructureError):
    """The cluster evicted or deleted a Job's pods. That does not mean that the Job is faulty."""


class HarnessError(InfrastructureError):
    """A harness failed by itself: it never reached the model, or could not go on talking to it."""

    def __init__(self, harness: str, problem: str, output: str) -> None:
        details = f"Its last output:\n{output.strip()}" if output.strip() else "It printed nothing."
        super().__init__(f"the harness {harness} {problem}. {details}")


class HarnessPromptTooLongError(HarnessError):
    """A harness's own prompt fills the context."""


def first_line(error: Exception) -> str:
    """Return the first line of a library's error, to quote in one of our messages."""
    return str(error).strip().partition("\n")[0]

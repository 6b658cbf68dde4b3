"""Failures that reach the user as one message instead of a traceback."""


class LorimerError(Exception):
    """The work ran and failed."""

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


class Busy(InputError):
    """Another live process holds the lock."""


class SandboxSetupError(InputError):
    """A sandbox cannot be made as asked. Once the gate has made it, that is the infrastructure's fault."""


class TaskError(SandboxSetupError):
    """One task is broken or needs more than the sandbox offers. Runs skip it."""


class NonRetryableError(LorimerError):
    """Trying the stage again would not help."""


class UpstreamStageError(NonRetryableError):
    """Another stage failed or has not finished."""


class BatchLostError(LorimerError):
    """The infrastructure lost most episodes of a batch."""


class WeightsChangedError(LorimerError):
    """A model server no longer has the weights that it was given."""


class InfrastructureError(LorimerError):
    """An episode failed through no fault of the policy. It is retried, then dropped, never scored."""


class PreemptedError(InfrastructureError):
    """The cluster took a Job's pods away, which says nothing of whether it can work."""


class HarnessError(InfrastructureError):
    """A harness failed by itself: it never reached the model, or could not go on talking to it."""

    def __init__(self, harness: str, problem: str, output: str) -> None:
        shown = f"Its last output:\n{output.strip()}" if output.strip() else "It printed nothing."
        super().__init__(f"the harness {harness} {problem}. {shown}")


class HarnessPromptTooLongError(HarnessError):
    """A harness's own prompt fills the context."""


def first_line(error: Exception) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return str(error).strip().partition("\n")[0]

"""Which weights a model server is to sample from."""

from lorimer.core.records import Record

VERSION_HEADER, MARK_HEADER = "lorimer-version", "lorimer-mark"
KEY_VARIABLE = "LORIMER_ENGINE_KEY"


class Weights(Record):
    """Locations. Without a `model`, it is the one whose files were just sent to the server.

    With `keeps_model`, a server that has the model of that name need not read it again. A server
    answers with the last `mark` that it was given, so one that has been restarted shows.
    """

    model: str | None
    revision: str | None = None
    adapter: str | None = None
    version: int | None = None
    keeps_model: bool = False
    mark: str | None = None

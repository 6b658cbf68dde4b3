"""This module ties the life of a run's own model server to the stage that uses it.

The stage renews a lease in the store, and the server stops once the lease is gone or no longer renewed. So a
stage that is killed leaves no server behind. A stage that hands its server over to the next extends the lease
once, for a bounded time. The server also uses the store to report a damaged file.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import Damaged, LorimerError
from lorimer.core.records import Document, Record
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

_LEASE_FILE = ".engine.json"
_DAMAGE_FILE = ".engine-damage.json"
_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0


class Handover(Record):
    """A Handover says that the servers of the Job `job` wait up to `seconds` for a stage to adopt them."""

    job: str
    seconds: float
    time: float
    """The wait began at this many seconds since the epoch."""
    usage: str
    """This names the record in which the wait counts as GPU time."""


class Lease(Document):
    """A Lease says that a stage still wants the model server named `server`."""

    server: str
    key: str
    """This is the server's API key. It is passed through the store so that it is in no pod's spec."""
    renewals: int
    """The server watches this number grow, so the two machines' clocks need not agree."""
    handover: Handover | None = None


class DamageReport(Document):
    """A server leaves this in the store when a damaged file stops it, since only its log would say so."""

    server: str
    location: str
    problem: str


class LeaseHolder:
    """A LeaseHolder is a stage's side of a lease. Without a `key`, it makes one for a new server."""

    def __init__(self, store: Store, server: str, key: str | None = None) -> None:
        self.server = server
        self.key = key or secrets.token_urlsafe(24)
        self.handover: Handover | None = None
        self._store = store
        self._renewals = count()

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Keep renewing the lease during the block. Then revoke it, unless `handover` has been set."""
        try:
            with send_heartbeats(self._renew, _RENEW_SECONDS):
                yield
        finally:
            with suppress(LorimerError):
                if self.handover:
                    self._renew(self.handover)
                else:
                    revoke_lease(self._store)

    def _renew(self, handover: Handover | None = None) -> None:
        lease = Lease(server=self.server, key=self.key, renewals=next(self._renewals), handover=handover)
        save(self._store, _LEASE_FILE, lease)


def revoke_lease(store: Store) -> None:
    store.remove(_LEASE_FILE)


def find_lease(store: Store) -> Lease | None:
    return load_if_exists(store, _LEASE_FILE, Lease)


def find_handed_over_lease(store: Store) -> Lease | None:
    """Return the lease if its server waits for a stage. The wait may be over, and the server gone."""
    try:
        lease = find_lease(store)
    except Damaged:
        return None  # the lease of a new server will replace it
    return lease if lease and lease.handover else None


def wait_for_expiry(store: Store, server: str) -> None:
    """Block until a server's lease is removed, given to another server, or no longer renewed."""
    last_lease = None
    expires_at = time.monotonic() + _EXPIRY_SECONDS
    while True:
        with suppress(LorimerError):
            lease = find_lease(store)
            if lease is None or lease.server != server:
                return
            if lease != last_lease:
                last_lease = lease
                expires_at = time.monotonic() + (
                    lease.handover.seconds if lease.handover else _EXPIRY_SECONDS
                )
        if time.monotonic() >= expires_at:
            return
        time.sleep(_RENEW_SECONDS / 2)


@contextmanager
def reporting_damage(store: Store, server: str) -> Iterator[None]:
    """In the server's process, tell the lease's holder of a damaged file that ends this block."""
    try:
        yield
    except Damaged as error:
        report = DamageReport(server=server, location=error.location, problem=error.problem)
        with suppress(LorimerError, OSError):
            save(store, _DAMAGE_FILE, report)
        raise


@contextmanager
def linking_reported_damage(store: Store, server: str) -> Iterator[None]:
    """In the stage's process, make the damage that the server reported the cause of this block's error."""
    try:
        yield
    except LorimerError as error:
        report = None
        with suppress(LorimerError, OSError):
            report = load_if_exists(store, _DAMAGE_FILE, DamageReport)
            store.remove(_DAMAGE_FILE)
        if report and report.server == server:
            raise error from Damaged(report.location, report.problem)
        raise

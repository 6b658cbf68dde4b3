"""This module ties the life of a run's own model server to the stage that uses it.

The stage renews a lease in the store, and the server stops once the lease is gone or no longer renewed. So a
stage that is killed leaves no server behind. The server also uses the store to report a damaged file.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import Damaged, LorimerError
from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

_LEASE_FILE = ".engine.json"
_DAMAGE_FILE = ".engine-damage.json"
_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0


class Lease(Document):
    """A Lease says that a stage still wants the model server named `server`."""

    server: str
    key: str
    """This is the server's API key. It is passed through the store so that it is in no pod's spec."""
    renewals: int
    """The server watches this number grow, so the two machines' clocks need not agree."""


class DamageReport(Document):
    """A server leaves this in the store when a damaged file stops it, since only its log would say so."""

    server: str
    location: str
    problem: str


@contextmanager
def grant_lease(store: Store, server: str) -> Iterator[str]:
    """Keep renewing a server's lease until the block ends, and yield the server's new API key."""
    key = secrets.token_urlsafe(24)
    renewals = count()

    def renew() -> None:
        save(store, _LEASE_FILE, Lease(server=server, key=key, renewals=next(renewals)))

    try:
        with send_heartbeats(renew, _RENEW_SECONDS):
            yield key
    finally:
        with suppress(LorimerError):
            store.remove(_LEASE_FILE)


def find_lease(store: Store) -> Lease | None:
    return load_if_exists(store, _LEASE_FILE, Lease)


def wait_for_expiry(store: Store, server: str) -> None:
    """Block until a server's lease is removed, given to another server, or no longer renewed."""
    last_lease = None
    renewed_at = time.monotonic()
    while time.monotonic() - renewed_at < _EXPIRY_SECONDS:
        with suppress(LorimerError):
            lease = find_lease(store)
            if lease is None or lease.server != server:
                return
            if lease != last_lease:
                last_lease = lease
                renewed_at = time.monotonic()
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

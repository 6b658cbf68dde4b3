"""A run's own model server lives only while a stage renews its lease, in the store."""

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

_KEY = ".engine.json"
_DAMAGE_KEY = ".engine-damage.json"
_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0


class Lease(Document):
    """`key` opens the server. It travels here, so it is in no pod's spec."""

    server: str
    key: str
    renewals: int


class DamageReport(Document):
    """A server leaves this in the store when a damaged file stops it, since only its log would say so."""

    server: str
    location: str
    problem: str


@contextmanager
def reporting_damage(store: Store, server: str) -> Iterator[None]:
    """In the server's process, tell the lease's holder of a damaged file that ends this block."""
    try:
        yield
    except Damaged as error:
        with suppress(LorimerError, OSError):
            save(
                store,
                _DAMAGE_KEY,
                DamageReport(server=server, location=error.location, problem=error.problem),
            )
        raise


@contextmanager
def linking_reported_damage(store: Store, server: str) -> Iterator[None]:
    """In the stage's process, make the damage that the server reported the cause of this block's error."""
    try:
        yield
    except LorimerError as error:
        report = None
        with suppress(LorimerError, OSError):
            report = load_if_exists(store, _DAMAGE_KEY, DamageReport)
            store.remove(_DAMAGE_KEY)
        if report and report.server == server:
            raise error from Damaged(report.location, report.problem)
        raise


@contextmanager
def grant_lease(store: Store, server: str) -> Iterator[str]:
    """Yields the key."""
    key, renewals = secrets.token_urlsafe(24), count()
    try:
        with send_heartbeats(
            lambda: save(store, _KEY, Lease(server=server, key=key, renewals=next(renewals))), _RENEW_SECONDS
        ):
            yield key
    finally:
        with suppress(LorimerError):
            store.remove(_KEY)


def find_lease(store: Store) -> Lease | None:
    return load_if_exists(store, _KEY, Lease)


def wait_for_expiry(store: Store, server: str) -> None:
    last, renewed = None, time.monotonic()
    while time.monotonic() - renewed < _EXPIRY_SECONDS:
        with suppress(LorimerError):
            lease = find_lease(store)
            if lease is None or lease.server != server:
                return
            if lease != last:
                last, renewed = lease, time.monotonic()
        time.sleep(_RENEW_SECONDS / 2)

"""This module implements a lock in an S3 bucket.

Not every S3 service has conditional writes. So each process writes a claim under its own key, keeps renewing
it, and looks for other claims. All times are the store's, so the machines' clocks need not agree.
"""

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import Busy, LorimerError
from lorimer.store.bucket import Bucket

_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 30.0


@contextmanager
def hold_lease(bucket: Bucket, prefix: str, location: str) -> Iterator[None]:
    """Hold the lock under `prefix` during the block. Messages call what it protects `location`.

    It waits for the claim of a dead process to expire. If that process was only stalled, it exits as soon as
    it finds that its claim is gone.
    """
    own_claim = prefix + uuid.uuid4().hex
    is_held = False

    def renew() -> None:
        if is_held and not bucket.has(own_claim) and bucket.list(prefix, recursive=True):
            print(f"lorimer: another process has taken over {location}", file=sys.stderr, flush=True)
            os._exit(1)  # cleaning up would remove what now belongs to the other process
        bucket.put(own_claim, b"")

    try:
        with send_heartbeats(renew, _RENEW_SECONDS):
            _wait_for_earlier_claims(bucket, prefix, own_claim, location)
            is_held = True
            yield
    finally:
        with suppress(LorimerError):  # the claim will expire
            bucket.delete([own_claim])


def _wait_for_earlier_claims(bucket: Bucket, prefix: str, own_claim: str, location: str) -> None:
    """Return once every earlier claim is gone or has expired. Raise Busy if one of them is renewed."""
    claims = bucket.list(prefix, recursive=True)
    earlier = {key: written for key, written in claims.items() if key != own_claim}

    while rivals := {key: written for key, written in claims.items() if key in earlier and written}:
        if any(written != earlier[key] for key, written in rivals.items()):
            raise Busy(f"another process is working in {location}")

        now = claims.get(own_claim)  # by the store's clock
        if now and (now - max(rivals.values())).total_seconds() > _EXPIRY_SECONDS:
            bucket.delete(rivals)
            return

        time.sleep(_RENEW_SECONDS / 5)
        claims = bucket.list(prefix, recursive=True)

"""A lock in a bucket. Not every S3 has conditional writes, so a claimant writes a key and looks for others.

Times are all the store's own, so clocks need not agree.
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
def hold_lease(bucket: Bucket, prefix: str, place: str) -> Iterator[None]:
    """Waits out the claim of a process that has died. One that only seemed dead ends when it finds out."""
    own, is_held = prefix + uuid.uuid4().hex, False

    def renew() -> None:
        if is_held and not bucket.has(own) and bucket.list(prefix, recursive=True):
            print(f"lorimer: another process has taken over {place}", file=sys.stderr, flush=True)
            os._exit(1)  # cleaning up would remove what is now the other's
        bucket.put(own, b"")

    try:
        with send_heartbeats(renew, _RENEW_SECONDS):
            first = claims = bucket.list(prefix, recursive=True)
            while rivals := {key: at for key, at in claims.items() if key != own and key in first and at}:
                if any(at != first[key] for key, at in rivals.items()):
                    raise Busy(f"another process is working in {place}")
                now = claims.get(own)
                if now and (now - max(rivals.values())).total_seconds() > _EXPIRY_SECONDS:
                    bucket.delete(rivals)
                    break
                time.sleep(_RENEW_SECONDS / 5)
                claims = bucket.list(prefix, recursive=True)
            is_held = True
            yield
    finally:
        with suppress(LorimerError):  # it will expire
            bucket.delete([own])

"""This module derives a random seed from labels that say what it is for.

A draw therefore does not depend on earlier draws, and a resumed run repeats it exactly.
"""

import hashlib
import random


def derive_seed(*parts: object) -> int:
    """Return a 48-bit seed that depends only on the text of the parts."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:6])


def make_rng(*parts: object) -> random.Random:
    return random.Random(derive_seed(*parts))

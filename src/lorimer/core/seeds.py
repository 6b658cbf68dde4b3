"""Randomness that depends on what is being drawn, not on what was drawn before, so a resume repeats it."""

import hashlib
import random


def derive_seed(*parts: object) -> int:
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:6])


def make_rng(*parts: object) -> random.Random:
    return random.Random(derive_seed(*parts))

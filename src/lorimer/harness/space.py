"""The 243 white-box harnesses, and the paper's choice among them."""

import re
from dataclasses import astuple, dataclass

from lorimer.errors import InputError

FACTORS = "STOCW"


@dataclass(frozen=True, order=True)
class Harness:
    """A level from 0 to 2 for each factor, named like S0T1O2C0W1."""

    system_prompt: int
    tools: int
    observation: int
    context: int
    workflow: int

    @property
    def name(self) -> str:
        return "".join(f"{factor}{level}" for factor, level in zip(FACTORS, astuple(self), strict=True))

    @classmethod
    def parse(cls, name: str) -> "Harness":
        levels = re.fullmatch("".join(f"{factor}([0-2])" for factor in FACTORS), name.strip().upper())
        if levels is None:
            raise InputError(
                f"unknown harness {name!r}: a name gives each of S, T, O, C and W a level "
                "of 0, 1 or 2, like S0T1O2C0W1"
            )
        return cls(*map(int, levels.groups()))


def _names(rows: str) -> tuple[str, ...]:
    return tuple(Harness(*map(int, row)).name for row in rows.split())


# From Harness Scaling (arXiv 2610.29458). The first is an orthogonal array of strength 2.
TRAIN_HARNESSES = _names(
    "00000 01111 02222 10011 11122 12200 20102 21210 22021 "
    "00221 01002 02110 10120 11201 12012 20212 21020 22101"
)
HELD_OUT_HARNESSES = _names(
    "02112 21120 01022 22001 01201 10021 00012 00101 02220 "
    "10110 10222 11000 12102 12211 20200 21112 21221 22010"
)

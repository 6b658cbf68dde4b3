"""The names, words and numbers that fill built-in tasks. The two splits share none."""

import random
from typing import Literal

Split = Literal["train", "held-out"]

_WORDS = """
    acid actor album anchor angel ant apple apron arch arrow atom badge bag ball banana band bank barn
    basket beach bean bear bed bee bell belt bench berry bike bird blade blanket boat bone book boot
    bottle bowl box brain brass bread brick bridge brush bucket butter cabin cable cake camel camp
    canal candle canvas cap carpet carrot castle cave chain chair chalk cheese cherry chest city clay
    cliff clock cloud coal coast coat coffee coin copper coral corn cotton cow crab crane cream crown
    cup deer desert desk diamond doctor dog door dragon dream drum duck eagle earth egg engine farm
    feather fence fern fire fish flag flame flour flower fog forest fork fox frog fruit garden garlic
    gate ghost giant ginger glass globe goat gold grain grape grass guitar hammer harbor hat hawk heart
    hill honey horn horse hotel house ice ink iron island jacket jar jungle king kitchen knife ladder
    lake lamp leaf lemon lion magnet maple market meadow metal milk mirror monkey moon moss mountain
    mouse mud needle nest ocean olive onion orange oven owl paint palace paper park pearl pencil pepper
    piano pig pilot pine planet plate pocket pond potato queen rabbit radio rain rice ring river road
    robot rock rocket roof rope rose salad salt sand shark sheep ship shirt shoe silk silver sky snake
    snow soap soup spider spoon star steam steel stone storm sugar summer sun tea tent tiger tomato
    tooth tower toy truck tunnel turtle valley village wagon wall water wave whale wheat wheel wind
    window wing winter wolf wood wool
""".split()  # noqa: SIM905
_NUMBERS = range(10, 100)
_HELD_OUT_EVERY = 4


def list_words(split: Split) -> list[str]:
    return [word for at, word in enumerate(_WORDS) if _belongs(at, split)]


def list_numbers(split: Split) -> list[int]:
    return [number for number in _NUMBERS if _belongs(number, split)]


def _belongs(position: int, split: Split) -> bool:
    # Shifted in each decade, so that no last digit marks a number as held out.
    return ((position + position // 10) % _HELD_OUT_EVERY == 0) == (split == "held-out")


class Content:
    """Draws for one task. No word or number is drawn twice."""

    def __init__(self, split: Split, rng: random.Random) -> None:
        self.rng = rng
        self._words = list_words(split)
        self._numbers = list_numbers(split)
        rng.shuffle(self._words)
        rng.shuffle(self._numbers)

    def word(self) -> str:
        return self._words.pop()

    def words(self, count: int) -> list[str]:
        return [self.word() for _ in range(count)]

    def number(self) -> int:
        return self._numbers.pop()

    def file(self, extension: str = "txt") -> str:
        return f"{self.word()}.{extension}"

    def shuffled(self, lines: list[str]) -> list[str]:
        return self.rng.sample(lines, len(lines))

    def filled(self, *names: str) -> dict[str, str]:
        """Files that each hold one word."""
        return {name: self.word() for name in names}

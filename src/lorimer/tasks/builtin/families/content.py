"""This module supplies the words and numbers in built-in tasks. Training and held-out tasks share none."""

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
    return [word for position, word in enumerate(_WORDS) if _is_in_split(position, split)]


def list_numbers(split: Split) -> list[int]:
    return [number for number in _NUMBERS if _is_in_split(number, split)]


def _is_in_split(position: int, split: Split) -> bool:
    # The pattern shifts in each decade, so that no last digit marks a number as held out.
    is_held_out = (position + position // 10) % _HELD_OUT_EVERY == 0
    return is_held_out == (split == "held-out")


class ContentSampler:
    """A ContentSampler draws the random words and numbers of one task. It never draws the same one twice."""

    def __init__(self, split: Split, rng: random.Random) -> None:
        self.rng = rng
        self._words = list_words(split)
        self._numbers = list_numbers(split)
        rng.shuffle(self._words)
        rng.shuffle(self._numbers)

    def draw_word(self) -> str:
        return self._words.pop()

    def draw_words(self, count: int) -> list[str]:
        return [self.draw_word() for _ in range(count)]

    def draw_number(self) -> int:
        return self._numbers.pop()

    def draw_file_name(self, extension: str = "txt") -> str:
        return f"{self.draw_word()}.{extension}"

    def shuffle(self, lines: list[str]) -> list[str]:
        """Return a shuffled copy of the lines."""
        return self.rng.sample(lines, len(lines))

    def fill_files(self, *names: str) -> dict[str, str]:
        """Return files with these names, each of which holds one word."""
        return {name: self.draw_word() for name in names}

import asyncio

import pytest

from lorimer.core.errors import InputError
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.matching.scorer import MatchScorer
from lorimer.reward.settings import RewardConfig


def match(kind, reply, expected):
    scorer = MatchScorer(RewardConfig(match=kind))
    return asyncio.run(scorer.score(RewardEpisode({"answer": expected}, final_answer=reply)))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("1,234.50", 1234.5),
        ("$18", "18"),
        ("\\boxed{7}", 7),
        ("48 + 24 = 72\n#### 72", "She sold 48/2 = 24 clips.\n#### 72"),
        ("3/4", 0.75),
        ("0.75", "3/4"),
        ("-5", -5),
        ("It falls to \u22125.", -5),
        ("She lost -$1,200.", -1200),
        ("After 3 days and 2 nights she has 12.", 12),
        ("After day 3, 12 apples are left.", 12),
        ("The answer is 18 dollars for 9 eggs.", 18),
        ("The answer is 9 * 2 = 18.", 18),
        ("**Final answer:** 42\n\nThat took 3 steps.", 42),
        ("The final answer is:\n$$\n42\n$$\nIt took 3 steps.", 42),
        ("She makes **$18** in 2 days.", 18),
        ("So 9 * 2 = 18 dollars in 7 days.", 18),
        ("<answer> 12 </answer> in 3 steps", 12),
        ("First \\boxed{5}. No, that forgot the tax, so it is \\boxed{6}.", 6),
        ("#### Step 1\nAdd them.\n#### Step 2\nThat makes 9.", 9),
        ("$\\boxed{\\dfrac{3}{4}}$", 0.75),
        ("\\boxed{-\\frac12}", -0.5),
        ("\\boxed{2\\frac{1}{2}}", 2.5),
        ("\\boxed{\\$1{,}000}", 1000),
        ("\\boxed{x = 90^\\circ}", 90),
        ("\\boxed{24 \\text{ cm}^2}", 24),
        ("The area is 24 m².", 24),
        ("1½ cups", 1.5),
        ("25%", 25),
        ("25%", 0.25),
        ("0.75 or 3/4", 0.75),
        ("about 1.5 million", 1_500_000),
        ("3 \\times 10^{8}", 3e8),
        ("0.0000001", 1e-7),
        ("0.333333", "1/3"),
        (".5", 0.5),
        ("- 5", 5),
        ("答案是１８。", 18),
        ("8", [7, 8]),
        ("0", 0),
    ],
)
def test_a_number_is_read_as_models_write_it(reply, expected):
    assert match("numeric", reply, expected).value == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("", 0),
        ("I do not know.", 0),
        ("5", -5),
        ("-5", 5),
        ("180", 18),
        ("1,000,001", 1_000_000),
        ("0.33", "1/3"),
        ("0.25%", "25%"),
        ("It is 7 at first, but in the end it is 9.", 7),
        ("\\boxed{none} after 7 tries", 7),
        ("1/0", 0),
        ("9" * 5000, 9),
        ("1e999", 1),
    ],
)
def test_another_number_does_not_match(reply, expected):
    assert match("numeric", reply, expected).value == 0


@pytest.mark.parametrize(
    "reply",
    [
        "5 6 7",
        "5, 6, 7",
        "5,6,7",
        "5\n6\n7",
        "- 5\n- 6\n- 7",
        "5, 6 and 7",
        "5, 6, 7 apples",
        "It is 5 or 6 or 7.",
        "5 apples, or maybe 7 apples",
        "The answer is 5, 6 or 7.",
        "The answer is 5-7.",
        "\\boxed{5, 6, 7}",
        "\\boxed{5} \\boxed{6} \\boxed{7}",
        "$\\boxed{5}$ or $\\boxed{7}$",
        "#### 5 6 7",
        "#### 5\n#### 6\n#### 7",
        "<answer>5</answer><answer>7</answer>",
        "5 + 7",
        "\\boxed{\\sqrt{7}}",
        "\\boxed{7\\pi}",
        "5^7",
        "\\boxed{x + 7}",
        "The answer is n-7.",
        "\\boxed{7 - y}",
        "\\boxed{5i}",
    ],
)
def test_a_list_of_guesses_or_an_unfinished_calculation_matches_none_of_its_numbers(reply):
    assert [match("numeric", reply, number).value for number in (5, 6, 7)] == [0, 0, 0]


def test_a_reply_never_matches_more_than_one_of_its_numbers():
    reply = " ".join(f"The answer is {number}." for number in range(20))
    assert sum(match("numeric", reply, number).value for number in range(20)) == 1


@pytest.mark.parametrize(
    ("reply", "expected", "value"),
    [
        (" paris.\n", "Paris", 1),
        ('**"New  York"**', "New York", 1),
        ("It lies on the Seine.\nAnswer: Paris", "Paris", 1),
        ("The answer is Paris. It lies on the Seine.", "Paris", 1),
        ("The answer is St. Louis.", "St. Louis", 1),
        ("So \\boxed{\\text{B}}", "B", 1),
        ("<answer>NYC</answer>", ["New York", "NYC"], 1),
        ("18", 18.0, 1),
        ("true", True, 1),
        ("Not Paris", "Paris", 0),
        ("Paris, London or Rome", "Paris", 0),
        ("The answer is Paris or Rome.", "Paris", 0),
        ("Answer: Paris\nAnswer: Rome", "Paris", 0),
        ("C", "C++", 0),
        ("", "Paris", 0),
    ],
)
def test_an_exact_match_ignores_only_presentation(reply, expected, value):
    assert match("exact", reply, expected).value == value


def test_a_match_explains_what_it_read():
    explanation = match("numeric", "So she pays $1,250 in all.", 18).explanation
    assert explanation == "The final answer was read as 1,250, and the task expects 18"


@pytest.mark.parametrize(
    "expected", [None, "", "many", [], {"value": 1}, float("nan"), "2x + 1", "3 hours and 1 minute"]
)
def test_a_task_without_a_usable_answer_is_an_error_and_not_a_zero(expected):
    with pytest.raises(InputError, match="its 'answer' is"):
        match("numeric", "1", expected)

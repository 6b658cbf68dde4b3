import numpy as np
import pytest

from lorimer.evaluation.effects import estimate_factor_effects
from lorimer.evaluation.formatting import is_reliable
from lorimer.evaluation.similarity import measure_similarity
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES, TRAIN_HARNESSES, HarnessSpace, parse_levels
from support.simulated import scored

HARNESSES = TRAIN_HARNESSES + HELD_OUT_HARNESSES
TRUTH = {f"{factor}{level}": 0 for factor in "STOCW" for level in (1, 2)} | {
    "T1": -0.05,
    "T2": -0.2,
    "W1": 0.1,
}
OFFSETS = np.array(
    [sum(TRUTH.get(f"{one}{at}", 0) for one, at in parse_levels(name).items()) for name in HARNESSES]
)


def effects(rng, tasks, is_attempted=True):
    chance = rng.uniform(0.2, 0.9, (tasks, 1)) + OFFSETS
    episodes = scored(rng, chance, HARNESSES, is_attempted=is_attempted).scores.episodes
    return {effect.level: effect.change for effect in estimate_factor_effects(episodes, HarnessSpace())}


def test_the_effects_are_recovered():
    found = effects(np.random.default_rng(0), 1500)
    assert {level: change.value for level, change in found.items()} == pytest.approx(TRUTH, abs=0.02)


@pytest.mark.parametrize(("tasks", "each"), [(15, 36), (72, 2), (90, 1)])
def test_their_intervals_cover_the_truth_however_many_harnesses_a_task_meets(tasks, each):
    rng = np.random.default_rng(0)
    hits = []
    values = []
    for _ in range(200):
        found = effects(rng, tasks, rng.random((tasks, 36)).argsort(1) < each)
        hits += [found[level].low <= true <= found[level].high for level, true in TRUTH.items()]
        values.append(found["T2"].value)
    assert np.mean(hits) == pytest.approx(0.95, abs=0.02) and np.mean(values) == pytest.approx(
        -0.2, abs=0.025
    )


def test_levels_that_always_go_together_get_no_effect():
    rng = np.random.default_rng(0)
    names = ["S0T0O0C0W0", "S1T1O0C0W0", "S0T0O2C0W0", "codex"]
    found = estimate_factor_effects(scored(rng, np.full((20, 4), 0.5), names).scores.episodes, HarnessSpace())
    assert {effect.level: effect.change is not None for effect in found} == {
        "S1": False,
        "T1": False,
        "O2": True,
    }


@pytest.mark.parametrize("attempts", [1, 4])
def test_a_black_box_is_placed_beside_the_harnesses_that_it_behaves_like(attempts):
    """Each level of T suits other tasks. All pass about as often, so a mean could not tell them apart."""
    rng = np.random.default_rng(0)
    names = [*TRAIN_HARNESSES, "claude-code", "codex"]
    by_level = rng.uniform(0, 1, (300, 3))
    kinds = [parse_levels(name)["T"] for name in TRAIN_HARNESSES] + [0, 2]
    alike = measure_similarity([scored(rng, by_level[:, kinds], names, attempts)])
    places = {place.harness: place for place in alike.places}
    for box, level in (("claude-code", "T0"), ("codex", "T2")):
        assert [level in one.harness for one in places[box].nearest] == [True] * 3
        on_map = sorted(
            TRAIN_HARNESSES,
            key=lambda name: abs(complex(places[name].x - places[box].x, places[name].y - places[box].y)),
        )
        assert all(level in name for name in on_map[:6])
    assert alike.agreement > 0.6
    if attempts > 1:
        true = np.sqrt(np.mean((by_level[:, 0] - by_level[:, 2]) ** 2))
        assert alike.distances[-1][-2] == pytest.approx(true, abs=0.04)


def test_harnesses_that_are_alike_lie_together_and_their_order_is_called_noise():
    rng = np.random.default_rng(0)
    alike = measure_similarity(
        [scored(rng, rng.uniform(0.2, 0.8, (200, 1)) + np.zeros(18), TRAIN_HARNESSES, 3)]
    )
    assert np.median(alike.distances) < 0.05 and abs(alike.agreement) < 0.3


@pytest.mark.parametrize(("harnesses", "tasks"), [(5, 20), (8, 30)])
def test_harnesses_that_do_not_differ_get_a_map_less_than_one_time_in_twenty(harnesses, tasks):
    rng = np.random.default_rng(0)
    chances = (rng.uniform(0.1, 0.9, (tasks, 1)) + np.zeros(harnesses) for _ in range(200))
    maps = [measure_similarity([scored(rng, chance, TRAIN_HARNESSES[:harnesses])]) for chance in chances]
    assert sum(map(is_reliable, maps)) < 10


def test_a_few_twins_run_once_are_close_and_their_order_is_not_vouched_for():
    rng = np.random.default_rng(0)
    alike = measure_similarity(
        [scored(rng, rng.uniform(0.2, 0.8, (2000, 1)) + np.zeros(3), TRAIN_HARNESSES[:3])]
    )
    assert np.max(alike.distances) < 0.15 and alike.agreement is None


def test_harnesses_that_share_no_tasks_get_no_map():
    rng = np.random.default_rng(0)
    assert (
        measure_similarity([scored(rng, np.full((18, 18), 0.5), TRAIN_HARNESSES, 2, is_attempted=np.eye(18))])
        is None
    )

"""Which harness each group gets. Every step is laid out by a newly opened run, as after a resume."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.report.made_up import begin
from lorimer.config.whole import Config
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.harness.whitebox.space import TRAIN_HARNESSES, parse_levels
from lorimer.pipeline.episodes.assignments import plan_evaluation_groups, plan_step_groups
from lorimer.rollout.schedule import HarnessSchedule, estimate_needs
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.tasks.files.contents import hash_task
from support.tasks import make_task


def hamming(one, other):
    return sum(first != second for first, second in zip(one, other, strict=True))


def opened(folder, tasks=5, **settings):
    run = begin(folder, Config.model_validate({"model": "m", **settings}))
    make_task(folder / "same")
    digest = hash_task(folder / "same")
    run.store.copy("same", f"tasks/{digest}")
    pool = [PoolTask(name=f"task{at}", digest=digest) for at in range(tasks)]
    run.save(run.graph.tasks / outputs.SPLIT, outputs.Split(train=pool, held_out=pool, skipped=[]))
    for number in range(1, run.graph.rounds + 1):
        run.save(run.graph.unit("synthesis", number) / outputs.POOL, outputs.Pool(tasks=pool))
    return run


def schedule_rounds(run, reward):
    """By round and step, the groups that were run. Their scores are stored as they would be."""
    rounds = []
    for number in range(1, run.graph.rounds + 1):
        rounds.append([])
        for step in range(1, run.config.train.steps + 1):
            groups = plan_step_groups(Run(run.store), number, step)
            rounds[-1].append(groups)
            episodes = [
                EpisodeScore(task=one.name, harness=one.harness, reward=reward(one), group=at)
                for at, group in enumerate(groups)
                for one in group
            ]
            run.save(outputs.scores_key(run.batch_key(number, step)), BatchScores(episodes=episodes))
    return rounds


@given(
    st.integers(0, 99),
    st.integers(1, 4),
    st.integers(1, 7),
    st.sampled_from([6, 18, 27]),
    st.sampled_from([0, 0.5]),
)
def test_a_task_meets_its_anchors_nearest_neighbours_on_successive_steps(seed, k, steps, size, adaptive):
    harness = {"per_task": k, "size": size, "adaptive_share": adaptive}
    train = {"steps": steps, "tasks_per_step": 3, "group_size": 3}
    with tempfile.TemporaryDirectory() as folder:
        run = opened(Path(folder), seed=seed, harness=harness, train=train)
        rounds = schedule_rounds(run, lambda one: one.seed % 2)
        # Laid out again when later batches are stored already.
        assert rounds[0] == [plan_step_groups(Run(run.store), 1, step) for step in range(1, steps + 1)]
    for batches in rounds:
        for group in (group for batch in batches for group in batch):
            assert len({(one.name, one.harness, one.tool_variant) for one in group}) == 1
            assert len({one.seed for one in group}) == 3
        for start in range(0, steps, k):
            for groups in zip(*batches[start : start + k], strict=True):
                anchor, *others = (group[0].harness for group in groups)
                nearest = sorted(hamming(anchor, name) for name in run.harnesses.train if name != anchor)
                assert len({group[0].name for group in groups}) == 1 and len({anchor, *others}) == len(groups)
                assert [hamming(anchor, name) for name in others] == nearest[: len(others)]


@given(st.integers(0, 99), st.sampled_from([0, 0.25, 0.5, 0.9]))
def test_every_harness_is_an_anchor_in_turn_whatever_the_needs(seed, share):
    schedule = HarnessSchedule(TRAIN_HARNESSES, 2, "nearest", share, seed)
    needs = dict.fromkeys(TRAIN_HARNESSES, 0)
    draws = round(2 * 18 / (1 - share))
    anchors = Counter(schedule.draw_harnesses(draw, needs | {"S0T0O0C0W0": 1})[0] for draw in range(draws))
    assert anchors == dict.fromkeys(TRAIN_HARNESSES, 2) | {"S0T0O0C0W0": draws - 34}


def test_ties_are_shared_evenly():
    schedule = HarnessSchedule(TRAIN_HARNESSES, 2, "nearest", 0, 0)
    pairs = Counter(tuple(schedule.draw_harnesses(draw)) for draw in range(18 * 200))
    tied = 0
    for anchor in TRAIN_HARNESSES:
        distances = {name: hamming(anchor, name) for name in TRAIN_HARNESSES if name != anchor}
        nearest = [name for name in distances if distances[name] == min(distances.values())]
        tied += len(nearest) > 1
        assert [pairs[anchor, name] for name in nearest] == pytest.approx(
            [200 / len(nearest)] * len(nearest), abs=25
        )
    assert tied == 6  # as in the paper's array


def test_the_ablations_repeat_the_anchor_or_take_any_other():
    def distances(assignment):
        schedule = HarnessSchedule(TRAIN_HARNESSES, 2, assignment, 0, 0)
        return {hamming(*schedule.draw_harnesses(draw)) for draw in range(200)}

    assert distances("same") == {0} and max(distances("nearest")) <= 3 and distances("random") == {2, 3, 4, 5}
    assert HarnessSchedule(["codex"], 2, "nearest", 0, 0).draw_harnesses(0) == ["codex"]


def test_a_black_box_is_the_furthest_neighbour():
    schedule = HarnessSchedule(["codex", "S0T0O0C0W0", "S2T2O2C2W2"], 2, "nearest", 0, 0)
    assert {tuple(schedule.draw_harnesses(draw)) for draw in range(60)} == {
        *(("codex", "S0T0O0C0W0"), ("codex", "S2T2O2C2W2")),
        *(("S0T0O0C0W0", "S2T2O2C2W2"), ("S2T2O2C2W2", "S0T0O0C0W0")),
    }


def test_adaptive_sampling_moves_groups_to_where_rewards_still_differ(tmp_path):
    """T0 is mastered and T1 is hopeless, so only T2 teaches."""

    def share_of_t2(adaptive):
        harness = {"adaptive_share": adaptive, "per_task": 1}
        train = {"steps": 9, "tasks_per_step": 12, "group_size": 4}
        run = opened(tmp_path / str(adaptive), harness=harness, train=train)
        last = schedule_rounds(run, lambda one: [1, 0, one.seed % 2][parse_levels(one.harness)["T"]])[-1]
        used = [group[0].harness for batch in last for group in batch]
        assert set(used) == set(TRAIN_HARNESSES)
        return sum("T2" in name for name in used) / len(used)

    assert share_of_t2(0) == pytest.approx(1 / 3) and share_of_t2(0.5) > 0.48


def test_an_untried_harness_takes_its_need_from_its_levels_and_old_groups_fade():
    needs = estimate_needs(["S1T2O0C0W0", "S1T1O0C0W0"], [[("S0T2O0C0W0", 0.5), ("S0T1O0C0W0", 0)]], 10)
    assert needs["S1T2O0C0W0"] > needs["S1T1O0C0W0"]
    needs = estimate_needs("ab", [[("a", 0.5), ("b", 0)], [("a", 0), ("b", 0.5)]], 1)
    assert needs["b"] > needs["a"]


@given(st.integers(1, 30), st.integers(1, 60))
def test_evaluation_gives_each_side_and_each_black_box_the_same_tasks(tasks, episodes):
    harness = {"held_out": ["S0T0O0C0W1", "S0T0O0C0W2", "codex"]}
    with tempfile.TemporaryDirectory() as folder:
        run = opened(Path(folder), tasks, harness=harness, evaluation={"episodes": episodes})
        cells = [(group[0].name, group[0].harness) for group in plan_evaluation_groups(run)]
    sides = [
        [cell for cell in cells if cell[1] in names]
        for names in (TRAIN_HARNESSES, harness["held_out"][:2], ["codex"])
    ]
    assert [len(side) for side in sides] == [episodes] * 3
    assert len({frozenset(task for task, _ in side) for side in sides}) == 1
    assert len(set(sides[0])) == min(episodes, tasks * 18)
    assert len({name for _, name in sides[0]}) == min(episodes, 18)

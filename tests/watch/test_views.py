"""Search, filters and what the views point out."""

import re

import pytest

from lorimer.watch.views.curves import Curves, Step
from support.watching import OTHER_HARNESS, ScriptedRun, make_episode

TYPED = [
    '"',
    "a OR b",
    "NEAR(a b)",
    "x*",
    "text:a",
    "'; DROP TABLE episodes; --",
    "%",
    "_",
    "\\",
    "(",
    "\0",
    ".*",
]


def test_a_search_finds_the_phrase_as_typed_and_not_only_its_words(run, folder, watch):
    run.take_step(
        [make_episode("phrase", 1, "I run RM  -rf\n/tmp/cache"), make_episode("words", 1, "rf then rm /tmp")],
        [
            make_episode("result", 0, result="ValueError: 没有这个文件 ошибка"),
            make_episode("odd", 0, "\ud800 lone"),
        ],
    )
    watcher = watch(folder)
    assert watcher.tasks(q="rm -rf /tmp/ca") == ["phrase"]
    assert "<mark>RM -rf</mark>" in watcher.view("episodes", q="rm -rf")["html"]
    assert watcher.tasks(q="tmp") == ["phrase", "words"]
    assert watcher.tasks(q="lone") == ["odd"]
    for query in ("valueerr", "这个", "ОШИБКА"):
        assert watcher.tasks(q=query) == ["result"]

    assert watcher.tasks(q="ValueError", **{"in": "tools"}) == ["result"]
    assert watcher.tasks(q="ValueError", **{"in": "model"}) == []
    assert watcher.tasks(q="ueError") == []
    assert watcher.tasks(q="ueError", within="1") == ["result"]


def test_what_is_typed_stays_text_in_every_query(run, folder, watch):
    run.take_step([make_episode(f"task-{index}", 1, f"say {text} now") for index, text in enumerate(TYPED)])
    watcher = watch(folder)
    for text in TYPED:
        expected = [f"task-{index}" for index, said in enumerate(TYPED) if text in said]
        assert watcher.tasks(q=text) == sorted(expected)
        assert watcher.tasks(task=text) == []
        fields = dict.fromkeys(
            ["harness", "ending", "from", "step", "min", "order", "after", "page", "id"], text
        )
        for view in ("episodes", "episode", "groups", "group", "tasks", "steps", "dropped", text):
            assert watcher.text(view, **fields)


def test_a_secret_is_masked_in_results_and_cannot_be_searched_for(run, folder, watch, monkeypatch):
    secret = "hunter2hunter2xyz"
    monkeypatch.setenv("SOME_API_KEY", secret)
    run.drop("b", f"refused {secret}")
    run.take_step([make_episode("a", 0, result=f"the key is {secret}.", problem=f"it printed {secret}")])
    run.take_step([make_episode("b", 0, f"I saw {secret}")])
    watcher = watch(folder)
    assert "the key is [SOME_API_KEY]" in watcher.text("episodes", q="the key")
    assert watcher.tasks(q=secret[:9]) == watcher.tasks(q=secret[:9], within="1") == []

    assert "answer I saw [SOME_API_KEY]" in watcher.text("episodes")

    (episode_id,) = watcher.episodes(task="a")
    for view in ("", "episodes", "episode", "group", "dropped"):
        assert secret not in str(watcher.view(view, id=episode_id))


def test_filters_combine(run, folder, watch):
    run.take_step([make_episode("row-1", 1), make_episode("row-1", 0, ending="out of turns")])
    run.take_step([make_episode("row-10", 0, harness=OTHER_HARNESS)], [make_episode("other", -2.5)])
    watcher = watch(folder)
    assert watcher.tasks(task="row-1") == ["row-1", "row-1"]
    assert watcher.tasks(task="ROW") == ["row-1", "row-1", "row-10"]
    assert watcher.tasks(harness=OTHER_HARNESS) == ["row-10"]
    assert watcher.tasks(ending="out of turns") == ["row-1"]
    assert watcher.tasks(outcome="failed", task="row") == ["row-1", "row-10"]
    assert watcher.tasks(max="-1") == ["other"]
    assert watcher.tasks(min="0", step="2") == ["row-10"]
    assert watcher.tasks(**{"from": "evaluation"}) == []
    assert next(iter(watcher.episodes(order="lowest").values())) == "other"


@pytest.mark.parametrize("fields", [{}, {"order": "highest"}, {"q": "needle"}])
def test_pages_list_each_episode_once_while_new_ones_arrive(run, folder, watch, fields):
    run.take_step([make_episode(f"task-{index}", index % 2, "needle") for index in range(60)])
    watcher = watch(folder)
    listed = []
    while True:
        listed += watcher.episodes(**fields).values()
        link = re.search(r'after=(\w+)">(Next page|Search on)', watcher.view("episodes", **fields)["html"])
        if not link:
            break
        run.play(make_episode("late", 1, "needle"), slot=2)
        fields = fields | {"after": link[1]}
    assert sorted(listed) == sorted(f"task-{index}" for index in range(60))


def test_it_points_out_tasks_that_always_fail_and_episodes_that_were_caught(run, folder, watch):
    run.take_step(
        [make_episode("hopeless", 0) for _ in range(4)], [make_episode("unlucky", 0) for _ in range(3)]
    )
    cheat = make_episode("mixed", 0, problem="it edited the tests")
    run.take_step([cheat, make_episode("mixed", 1), make_episode("mixed", 0), make_episode("mixed", 0)])
    watcher = watch(folder)
    assert "1 task always fails hopeless 1 episode caught cheating it edited the tests" in watcher.text()
    assert "1 task" in watcher.text("tasks", only="failing") and "mixed" not in watcher.text(
        "tasks", only="failing"
    )
    assert "mixed Solve mixed. 1 caught 4 25%" in watcher.text("tasks", only="caught")
    assert "mixed" in watcher.text("groups") and "hopeless" not in watcher.text("groups")


def test_a_shaped_reward_shows_as_a_mean_with_its_parts(run, folder, watch):
    def make_group(task, rewards):
        return [make_episode(task, reward, parts={"correct": reward + 1, "length": -1}) for reward in rewards]

    run.take_step(make_group("bad", [-9, -9, -8, -8]), make_group("good", [-3, -1, -2, -2]))
    watcher = watch(folder)
    overview = watcher.text()
    assert "Mean reward -5.25" in overview and "correct -4.25" in overview
    assert "1 task always fails bad" in overview and "passed" not in overview

    (best,) = watcher.episodes(min="-1")
    page = watcher.view("group", id=best)
    assert [view["reward"] for view in page["episodes"].values()] == [-1, -3]


def test_a_task_that_always_scores_1_of_5_always_fails(run, folder, watch):
    run.take_step(
        [make_episode("hopeless", 1) for _ in range(4)],
        [make_episode("mixed", reward) for reward in (1, 2, 4, 5)],
    )
    assert "1 task always fails hopeless" in watch(folder).text()


def test_one_large_penalty_does_not_hide_a_task_that_always_scores_0(run, folder, watch):
    run.take_step(
        [make_episode("hopeless", 0) for _ in range(4)],
        [make_episode("mixed", reward) for reward in (-5, 0, 0.5, 0.9)],
    )
    assert "1 task always fails hopeless" in watch(folder).text()


def test_a_reward_between_0_and_1_is_shaped_even_beside_passes_and_failures(run, folder, watch):
    run.take_step([make_episode("a", reward) for reward in (0, 0.5, 1)])
    assert "Mean reward 0.5" in watch(folder).text()


def test_a_step_whose_loss_is_not_finite_or_not_computed_is_left_out_of_the_curve(folder, watch):
    run = ScriptedRun(folder).start_training()
    run.take_step([make_episode("a", 1)], loss=0.5)
    run.take_step([make_episode("a", 1)], loss=float("nan"), skipped=True)
    run.take_step([make_episode("a", 1)], loss=0, entropy=0, tokens_computed=0)
    watcher = watch(folder)
    assert "Entropy 1.5" in watcher.text()
    assert "Loss 0.5" in watcher.text() and "Rollout 12.5 s" in watcher.text()
    assert "step 2 skipped" in watcher.text("steps")


def test_a_long_run_has_few_columns_and_keeps_its_spikes():
    steps = [Step(1, number, {"gradient_norm": 80 if number == 777 else 1}) for number in range(1, 5001)]
    (curve,) = Curves(steps, "", "").sections["Trainer"]
    (line,) = curve.chart.lines
    assert len(line.points) <= 150
    assert min(point.high for point in line.points) == curve.chart.to_y(80)

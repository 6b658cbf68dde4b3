"""`lorimer regrade`, on a run that release 0.1.0 stored and on an evaluation of rows."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from lorimer.api.regrade import regrading
from lorimer.api.regrade.changes import compare_rankings
from lorimer.export.episodes import list_stored_batches, read_episodes
from lorimer.reward.conversation import build_messages
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.judges import judge_settings, read_transcript, verdict
from support.rows import write_rows
from support.runs import snapshot
from support.writers import endpoint

RELEASED_EPISODES = 96


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


@pytest.fixture
def released(unpacked, tmp_path):
    return shutil.copytree(unpacked, tmp_path / "run")


def as_flags(*settings):
    return [f"--set={setting}" for setting in settings]


def write_function(folder, body):
    (folder / "new.py").write_text(f"def score(episode):\n    {body}\n")
    return f"--set=reward.function={folder / 'new.py'}:score"


def test_a_run_s_own_reward_changes_nothing_and_the_run_is_not_written_to(lorimer, released):
    before = snapshot(released)
    result = lorimer("regrade", released)
    assert result.code == 0
    assert f"changes for 0 of {RELEASED_EPISODES} episodes" in result.out
    assert "The ranking changes in 0 of 10 groups." in result.out
    assert "not finished" in result.err
    assert snapshot(released) == before


def test_a_new_function_sees_each_episode_with_its_own_task_and_transcript(lorimer, released, tmp_path):
    body = (
        "assert episode.prompt.strip() in episode.messages[1]['content']; return len(str(episode.messages))"
    )
    flags = [write_function(tmp_path, body), "--set=reward.weights.tests=0"]
    found = lorimer("regrade", released, *flags, "--json").json()

    store = open_store(str(released))
    exported = read_episodes(store, list_stored_batches(store)[1], ["training", "evaluation"], False)
    expected = {
        episode.id: (episode.outcome.reward, len(str(build_messages(episode.texts.transcript))))
        for episode in exported
    }
    changes = found["changed_episodes"]
    assert {change["id"]: (change["before"], change["after"]) for change in changes} == expected
    sizes = [change["after"] - change["before"] for change in changes]
    assert sizes == sorted(sizes, reverse=True)


def test_the_summary_counts_episodes_and_rankings(lorimer, released, tmp_path):
    write_function(tmp_path, "return {'failed': -2 * episode.tests.reward}")
    (tmp_path / "new.toml").write_text('model = "x"\n[reward]\nfunction = "new.py:score"\n')
    words = ["regrade", released, "--config", tmp_path / "new.toml", "--round=1", "--kind=training"]
    found = lorimer(*words, "--json").json()
    assert found["summary"] == [
        {
            "part": "round-1 training",
            "episodes": 36,
            "raised": 0,
            "lowered": 10,
            "mean_before": pytest.approx(10 / 36),
            "mean_after": pytest.approx(-5 / 36),
        }
    ]
    assert [group["change"] for group in found["changed_groups"]] == ["reversed"] * 4

    text = lorimer(*words, "--show=1").out
    assert "The ranking changes in 4 of 6 groups: 4 reversed." in text
    assert "round-1-step-0001-0001-01  1 → -0.5 (-1.5)" in text
    assert "(1 of 10; --show" in text
    assert f"lorimer watch {released}" in text


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([0, 1, 1], [-3, 7, 7], None),
        ([0.3, 0.3], [0.1 + 0.2, 0.3], None),
        ([0, 1, 1], [0.6, 0.5, 1], "reversed"),
        ([0, 1, 1], [0, 0.5, 1], "ties changed"),
        ([0, 1], [2, 2], "now flat"),
        ([0, 0], [0, -1], "no longer flat"),
    ],
)
def test_a_ranking_is_an_order(before, after, expected):
    assert compare_rankings(before, after) == expected


def test_filters_choose_episodes(lorimer, released):
    def count(*flags):
        return lorimer("regrade", released, *flags, "--json").json()["regraded"]

    assert count("--round=1") == 36 + 12
    assert count("--kind=training", "--round=2", "--task=b") == 12
    assert count("--kind=evaluation", "--harness=S2T0O2C0W0") == 18
    assert count("--kind=training", "--limit=17") == 12
    assert count("--kind=training", "--limit=1") == 6
    assert "no finished batch with such episodes" in lorimer("regrade", released, "--round=9").err


def test_a_new_judge_scores_a_fixed_sample_unless_all_are_asked_for(lorimer, released, monkeypatch):
    monkeypatch.setattr(regrading, "_DEFAULT_JUDGED_EPISODES", 6)
    with endpoint(lambda request: verdict(request, 0.5, "So-so.\x1b[2J")) as server:
        words = ["regrade", released, "--kind=evaluation", "--round=1", *as_flags(*judge_settings(server))]
        first = lorimer(*words)
        assert len(server.requests) == 1 + 6  # The first call is the check.
        assert "a sample of the 12 episodes" in first.out
        assert "judge: So-so.\\x1b[2J" in first.out
        assert "The judge took 7 calls" in first.out
        assert lorimer(*words).out == first.out
        assert lorimer(*words, "--all", "--json").json()["regraded"] == 12


def test_a_spent_budget_still_shows_what_was_paid_for(lorimer, released):
    with endpoint(lambda request: verdict(request, 0.5)) as server:
        budget = ["reward.judge.token_budget=4800", "reward.judge.max_tokens=900"]
        result = lorimer("regrade", released, *as_flags(*judge_settings(server), *budget), "--json")
    assert result.code == 1
    assert "reward.judge.token_budget" in result.json()["stopped"]
    assert result.json()["regraded"] == len(server.requests) - 1 == 3


def test_an_episode_that_the_function_fails_on_is_named_and_is_no_zero(lorimer, released, tmp_path):
    flags = [write_function(tmp_path, "return 1 / episode.tests.reward"), "--round=1", "--kind=evaluation"]
    result = lorimer("regrade", released, *flags)
    assert result.code == 1
    assert "changes for 0 of 11 episodes" in result.out
    assert "failed on 1 episode. On evaluation-round-1-0005-00" in result.out
    assert "ZeroDivisionError" in result.out


def test_a_reward_that_always_fails_is_not_tried_on_everything(lorimer, released, monkeypatch):
    monkeypatch.setattr(regrading, "_MAX_FAILURES_IN_A_ROW", 2)
    monkeypatch.setattr(regrading, "_MIN_GROUPS_AT_ONCE", 1)
    with endpoint(lambda request: 400 if len(server.requests) > 1 else verdict(request, 1)) as server:
        flags = as_flags(*judge_settings(server), "reward.judge.concurrency=1")
        found = lorimer("regrade", released, *flags, "--json").json()
    assert (len(found["failed"]), found["regraded"]) == (6, 0)  # The first group has six episodes.
    assert "in a row" in found["stopped"]


def test_ctrl_c_shows_the_verdicts_that_have_been_paid_for(lorimer, released, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(regrading, "_MIN_GROUPS_AT_ONCE", 1)
    monkeypatch.setattr(regrading.RegradeResult, "add_group", interrupt)
    with endpoint(lambda request: verdict(request, 1)) as server:
        flags = as_flags(*judge_settings(server), "reward.judge.concurrency=1")
        found = lorimer("regrade", released, *flags, "--json").json()
    assert (found["regraded"], found["stopped"]) == (6, "it was interrupted")


def test_it_says_what_it_could_not_read(lorimer, released):
    run = Run(open_store(str(released)))
    run.save(run.batch_key(1, 1), outputs.NO_EPISODES)
    (released / run.batch_key(1, 2)).write_text("{")
    damaged = snapshot(released)
    result = lorimer("regrade", released)
    assert f"0 of {RELEASED_EPISODES - 24} episodes" in result.out
    assert "24 episodes could not be read" in result.out
    assert "batch-0001.json have been pruned" in result.out
    assert "batch-0002.json is damaged" in result.out
    assert snapshot(released) == damaged

    run.save(outputs.PRUNED, outputs.Notice(text="retention.episodes has removed its episodes"))
    assert "retention.episodes" in lorimer("regrade", released).err


def test_only_the_reward_can_be_changed(lorimer, released, tmp_path):
    assert "only settings under reward" in lorimer("regrade", released, "--set=train.steps=1").err
    (tmp_path / "none.toml").write_text('model = "x"')
    assert "no [reward] section" in lorimer("regrade", released, "--config", tmp_path / "none.toml").err


def store_reward(run, **reward):
    """Give a stored run this reward, as its author could have."""
    file = json.loads((run / outputs.RUN_FILE).read_text())
    file["config"]["reward"] = reward
    file["reward_fingerprint"] = "abc"
    file.pop("checksum")
    (run / outputs.RUN_FILE).write_text(json.dumps(file))


def evaluate_on(run, server):
    return ["eval", "--model=policy", "--endpoint", server.url, "--harness=S0T0O0C0W0", "--tasks", run]


def test_a_stored_function_runs_only_if_it_is_trusted(lorimer, released, tmp_path):
    store_reward(released, function="theirs.py:score")
    mark = tmp_path / "it-ran"
    (released / "reward/abc").mkdir(parents=True)
    (released / "reward/abc/theirs.py").write_text(f"open('{mark}', 'w')\nscore = lambda episode: 1")
    regrade = ["regrade", released, "--limit=1"]

    with endpoint(lambda request: "Done.") as server:
        for words in (regrade, [*regrade, "--set=reward.weights.tests=2"], evaluate_on(released, server)):
            refused = lorimer(*words)
            assert refused.code == 2
            assert "theirs.py:score outside any sandbox" in refused.err
            assert "--trust-reward" in refused.err
    assert lorimer(*regrade, write_function(tmp_path, "return 1")).code == 0
    assert not mark.exists()

    assert lorimer(*regrade, "--trust-reward").code == 0
    assert mark.exists()


def test_a_stored_judge_gets_a_key_only_if_it_is_trusted(lorimer, released, monkeypatch):
    monkeypatch.setenv("GRADER_AUTH", "plum-orchard-lantern")
    regrade = ["regrade", released, "--limit=1", "--set=reward.judge.rubric=Be kind."]
    with endpoint(lambda request: verdict(request, 1)) as server:
        judge = {"url": server.url, "model": "big", "rubric": "Be brief.", "api_key_env": "GRADER_AUTH"}
        store_reward(released, judge=judge)
        for words in (regrade, evaluate_on(released, server)):
            assert f"the value of GRADER_AUTH to {server.url}" in lorimer(*words).err
        assert not server.requests
        assert lorimer(*regrade, "--trust-reward").code == 0


def test_an_evaluation_keeps_its_rows_its_function_and_its_verdicts(lorimer, tmp_path):
    rows = [{"prompt": f"Name {city}.", "answer": city} for city in ("Paris", "Rome")]

    def answer(request):
        if request["model"] == "policy":
            return "Paris"
        is_right = read_transcript(request)[-1]["text"] in request["messages"][0]["content"]
        return verdict(request, 0.75 if is_right else 0.25, "I compared them.")

    out = tmp_path / "out"
    with endpoint(answer) as server:
        result = lorimer(
            *("eval", "--model=policy", "--endpoint", server.url, "--harness=S0T0O0C0W0", "--out", out),
            *("--tasks", write_rows(tmp_path / "rows.jsonl", rows)),
            write_function(tmp_path, "return len(episode.task['answer'])"),
            *as_flags(*judge_settings(server, "It must say {{answer}}.")),
        )
    assert result.code == 0, result.err
    assert "the judge took 3 calls" in result.err
    assert "the judge (3 calls)" in (out / "report.html").read_text()

    # The judge has gone, and so have the user's files.
    (tmp_path / "new.py").unlink()
    (tmp_path / "rows.jsonl").unlink()
    moved = out.rename(tmp_path / "moved")
    same = lorimer("regrade", moved, "--trust-reward", "--json").json()
    assert (same["regraded"], same["changed_episodes"], same["failed"]) == (2, [], [])

    flags = ["--set=reward.weights.function=0", "--trust-reward", "--json"]
    changes = lorimer("regrade", moved, *flags).json()["changed_episodes"]
    assert [(change["before"], change["after"]) for change in changes] == [(2.875, 0.75), (2.125, 0.25)]
    assert changes[0]["explanations"] == {"judge": "I compared them."}

    (tmp_path / "match.toml").write_text('[reward]\nmatch = "exact"')
    changes = lorimer("regrade", moved, "--config", tmp_path / "match.toml", "--json").json()[
        "changed_episodes"
    ]
    assert sorted(change["after"] for change in changes) == [0, 1]

    (moved / "reward-inputs.json").unlink()  # Release 0.1.0 did not write it.
    flags = [write_function(tmp_path, "return len(episode.task)"), "--set=reward.weights.tests=0"]
    result = lorimer("regrade", moved, *flags, "--json")
    assert "did not store its tasks" in result.err
    assert [change["after"] for change in result.json()["changed_episodes"]] == [0, 0]


@pytest.mark.slow
def test_a_judged_run_in_s3_stops_at_its_budget_resumes_and_regrades_to_itself(
    lorimer, tiny_model, tmp_path, s3, monkeypatch
):
    monkeypatch.setenv("GRADER_AUTH", "plum-orchard-lantern")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Count to {end}.", "answer": end} for end in range(6)])
    (tmp_path / "reward.py").write_text("def score(episode):\n    return -len(str(episode.messages)) / 100\n")
    (tmp_path / "my.toml").write_text(
        f"""
        model = {json.dumps(str(tiny_model))}
        tasks = "rows.jsonl"
        rounds = 1
        reward.function = "reward.py:score"
        reward.judge = {{ api_key_env = "GRADER_AUTH", max_tokens = 900 }}
        harness = {{ train = ["S0T0O0C0W0"], held_out = [] }}
        episode = {{ max_turns = 1, reply_tokens = 8 }}
        warm_start = {{ demonstrations = 0 }}
        curriculum = {{ probes = 1 }}
        train = {{ steps = 2, tasks_per_step = 2, group_size = 2 }}
        evaluation = {{ episodes = 2 }}
        """
    )

    def answer(request):
        return verdict(request, len(server.requests) % 5 / 4, "The key is plum-orchard-lantern.")

    with endpoint(answer) as server:
        words = [
            "run",
            tmp_path / "my.toml",
            "--out",
            s3,
            *as_flags(*judge_settings(server, "Is it {{answer}}?")),
        ]
        stopped = lorimer(*words, "--set=reward.judge.token_budget=12000")
        assert stopped.code == 1
        assert "reward.judge.token_budget (12,000)" in stopped.err
        assert "has used 12,000 tokens" in lorimer(*words, "--set=reward.judge.token_budget=12000").err
        assert len(server.requests) == 10
        finished = lorimer(*words, "--set=reward.judge.token_budget=1000000")
        assert finished.code == 0, finished.err
    assert f"The judge took {len(server.requests)} calls" in finished.out

    store = open_store(s3)
    assert f"the judge ({len(server.requests)} calls)" in store.read(outputs.REPORT).decode()

    monkeypatch.delenv("GRADER_AUTH")  # Otherwise the export would mask it.
    episodes = list(read_episodes(store, list_stored_batches(store)[1], ["training", "evaluation"], False))
    reasons = {episode.texts.evidence.scores["judge"].explanation for episode in episodes}
    assert reasons == {"The key is [GRADER_AUTH]."}

    found = lorimer("regrade", s3, "--trust-reward", "--json").json()
    assert (found["regraded"], found["changed_episodes"], found["compared_groups"]) == (len(episodes), [], 4)
    flags = ["--set=reward.weights.judge=3", "--trust-reward", "--json"]
    assert lorimer("regrade", s3, *flags).json()["changed_episodes"]

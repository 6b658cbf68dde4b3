import asyncio
import itertools
import json

import pytest

from lorimer.curriculum.actions import ACTIONS
from lorimer.gateway.conversation import Message
from lorimer.gateway.external import ExternalReply
from lorimer.store.locations import open_store
from lorimer.synthesis.settings import WriterConfig
from lorimer.synthesis.writers.model.client import WriterClient
from lorimer.synthesis.writers.model.prompts import build_request
from lorimer.synthesis.writers.model.replies import runs_new_commands
from lorimer.tasks.harbor.reader import load_task
from support.runs import read_json, snapshot
from support.tasks import PASS_IF, make_task
from support.writers import Cut, endpoint, reply


@pytest.fixture
def rewrite(lorimer, tmp_path):
    def call(server, *settings, seeds="a", action="increase"):
        for name in seeds:
            make_task(tmp_path / "seeds" / name, {"instruction.md": f"Create done, {name}."})
        flags = [f"--set={one}" for one in ("sandbox.containers=none", *settings)]
        words = ["--action", action, "--out", tmp_path / "out", "--json", *server.flags, *flags]
        return lorimer("tasks", "rewrite", tmp_path / "seeds", *words)

    return call


def fresh_replies():
    words = itertools.count()
    return lambda request: reply(word=f"w{next(words)}")


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_cut_reply_is_asked_for_again_and_a_good_one_becomes_a_task(rewrite, lorimer, tmp_path, api):
    with endpoint([429, Cut(reply()), reply()]) as server:
        result = rewrite(server, f"writer.api={api}", "writer.input_price=3", "writer.output_price=15").json()
    (row,) = result["tasks"]
    assert "cut off" in row["failures"][0] and "cut off" in json.dumps(server.requests[2]["messages"][-1])
    assert result["spending"] == {"calls": 2, "input_tokens": 2000, "output_tokens": 400, "cost": 0.012}
    (entry,) = read_json(tmp_path / "out" / row["child"] / "lineage.json")["rewrites"]
    assert (entry["parent"], entry["action"], entry["technique"]) == ("a", "increase", "model big")
    assert lorimer("tasks", "check", tmp_path / "out").out == "1 of 1 task ok\n"


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Sorry, no.", "has no === FILE"),
        (reply()[:-12], "does not end with"),
        (reply({"tests/test.sh": None}), "has no tests/"),
        (reply({"solution/solve.sh": "#!/bin/bash\ncpy plum.txt"}), "cpy: command not found"),
        (reply({"tests/test.sh": PASS_IF.format("true")}), "doing nothing scores 1"),
        (reply({"tests/test.sh": PASS_IF.format("[ -s out.txt ]")}), "pass a damaged solution"),
        (
            reply({"solution/solve.sh": "#!/bin/bash\necho 1 > /logs/verifier/reward.json"}),
            "the oracle scores 0",
        ),
        (
            reply({"environment/help.sh": "#!/bin/sh\ncp plum.txt out.txt"}),
            "puts solution/solve.sh into the image",
        ),
        (reply({"environment/Dockerfile": "FROM mine/own"}), "may not gain the line `FROM"),
        (reply({"environment/Dockerfile": "FROM debian:bookworm\nRUN --network=host true"}), "may not gain"),
        (reply({"environment/Dockerfile": "FROM debian:bookworm\n# a\rFROM mine/own"}), "may not gain"),
        (
            reply(
                {"instruction.md": "# canary\nDo it.", "solution/solve.sh": None, "solution/a.py": "1"}
            ).replace("=== END", "=== DELETE solution/solve.sh ===\n=== END"),
            "solve.sh is missing",
        ),
        (reply({"instruction.md": "Create done, a."}), "the task is as it was"),
        (
            reply(
                {
                    "solution/solve.sh": "#!/bin/bash\ntouch out.txt",
                    "tests/test.sh": PASS_IF.format("[ -f out.txt ]"),
                }
            ),
            "pass a damaged solution",
        ),
        (reply({"tests/check.py": "assert 1", "environment/a.py": "assert 1"}), "puts tests/check.py into"),
        (reply({"environment/.dockerignore": "[a-Z]"}), "is not a pattern"),
        (reply({"environment/plum.txt/x": "x"}), "cannot be written"),
        *(
            (reply({name: "x"}), "may not write")
            for name in (
                "../x",
                "environment/../../x",
                "OUTSIDE/x",
                "task.toml",
                "environment/compose.yaml",
                "tests/..",
            )
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_reply_is_refused_and_the_model_is_told_why(rewrite, tmp_path, said, cause):
    outside = tmp_path / "outside"
    outside.mkdir()
    with endpoint([said.replace("OUTSIDE", str(outside)), reply()]) as server:
        (row,) = rewrite(server).json()["tasks"]
    assert row["child"] and len(row["failures"]) == 1 and cause in row["failures"][0]
    assert cause in server.requests[1]["messages"][-1]["content"] and not snapshot(outside)


def test_an_easier_task_must_change_its_environment_and_attempts_run_out(rewrite):
    unchanged = {"environment/Dockerfile": None, "environment/plum.txt": None}
    with endpoint([reply(unchanged)] * 2) as server:
        result = rewrite(server, "writer.attempts=2", action="reduce")
    assert (result.code, result.json()["tasks"][0]["failures"]) == (
        1,
        ["an easier task must change environment/ too"] * 2,
    )


def test_a_model_cannot_add_to_a_build_beside_a_registrys_secret(tmp_path):
    def task(name, dockerfile, script="true"):
        files = {
            "environment/Dockerfile": f"FROM a\nCOPY go .\nRUN sh go\n{dockerfile}",
            "environment/go": script,
        }
        return load_task(make_task(tmp_path / name, files))

    drafts = [task("copies", "COPY . /app"), task("runs", "RUN id"), task("edits", "", "id")]
    assert [runs_new_commands(draft, task("seed", "")) for draft in drafts] == [False, True, True]


def test_drafts_that_no_sandbox_starts_for_do_not_end_the_work(rewrite):
    with endpoint(
        lambda request: reply({"environment/Dockerfile": "FROM debian:bookworm\nENV ''=x"})
    ) as server:
        rows = rewrite(server, "writer.attempts=1", seeds="abc").json()["tasks"]
    assert ["setenv failed" in row["failures"][0] for row in rows] == [True] * 3


def test_no_call_is_paid_for_again_after_the_endpoint_fails(rewrite):
    with endpoint([reply(word="one"), 401, reply(word="two"), reply(word="three")]) as server:
        stopped = rewrite(server, "writer.concurrency=1", seeds="abc")
        assert stopped.code == 1 and "401" in stopped.err and len(server.requests) == 2
        resumed, again = (rewrite(server, seeds="abc") for _ in range(2))
    assert resumed.code == 0 and resumed.json() == again.json() and len(server.requests) == 4


def test_a_request_that_is_refused_costs_only_its_own_task(rewrite):
    with endpoint(lambda request: 400 if "done, a" in str(request) else reply()) as server:
        first, second = rewrite(server, seeds="ab").json()["tasks"]
    assert "400" in first["failures"][0] and second["child"]


def test_the_token_budget_holds_with_calls_side_by_side(rewrite):
    with endpoint(fresh_replies()) as server:
        result = rewrite(server, "writer.token_budget=4000", "writer.max_tokens=800", seeds="abcdef").json()
    assert result["spending"]["calls"] == len(server.requests) == 3
    assert [row["failures"] for row in result["tasks"]].count(["writer.token_budget is spent"]) == 3


@pytest.mark.parametrize(
    ("limits", "most_at_once", "least_seconds"),
    [
        ({"concurrency": 2}, 2, 0),
        ({"requests_per_minute": 600}, 4, 0.3),
        ({"tokens_per_minute": 60_000, "max_tokens": 1}, 4, 0.3),
    ],
)
def test_calls_keep_to_their_limits(tmp_path, limits, most_at_once, least_seconds):
    starts = []
    under_way = [0]

    async def ask(request):
        starts.append(asyncio.get_running_loop().time())
        under_way.append(under_way[-1] + 1)
        await asyncio.sleep(0.05)
        under_way.append(under_way[-1] - 1)
        return ExternalReply(Message("assistant", ""), 108, 1, False)

    async def four_calls():
        client = WriterClient(ask, WriterConfig(**limits), open_store(str(tmp_path)))
        await asyncio.gather(*(client.call(key, [Message("user", "x" * 300)]) for key in "abcd"))

    asyncio.run(four_calls())
    assert max(under_way) <= most_at_once and starts[-1] - starts[0] >= least_seconds - 0.01


def test_each_action_and_baseline_has_a_prompt_of_its_own(tmp_path):
    task = load_task(make_task(tmp_path, {"environment/big.log": "line\n" * 9000}))
    asked = [build_request(task, action, ["git"], "posterior") for action in ACTIONS]
    asked += [
        build_request(task, ACTIONS[0], ["git"], one)
        for one in ("few-shot", "self-instruct", "evol-instruct")
    ]
    assert len(set(asked)) == 9
    assert all("touch done" in one and "skills: git" in one and len(one) < 3000 for one in asked)


def test_the_policy_can_write_and_its_nonsense_is_only_refused(lorimer, tiny_model, tmp_path):
    flags = ["--model", tiny_model, "--set=writer.max_tokens=8", "--set=writer.attempts=2", "--json"]
    result = lorimer(
        "tasks", "rewrite", make_task(tmp_path / "a"), "--action=reduce", "--out", tmp_path / "out", *flags
    )
    assert (result.code, result.json()["spending"]["calls"], len(result.json()["tasks"][0]["failures"])) == (
        1,
        2,
        2,
    )

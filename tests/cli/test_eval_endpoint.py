"""`lorimer eval` on a model that only has a chat API."""

import json

import pytest

from support.gateway import episode_of
from support.harnesses import LOOP_RECIPE, fenced
from support.models import scripted_gateway
from support.runs import packed_in
from support.tasks import make_task
from support.writers import endpoint


@pytest.fixture
def tasks(tmp_path):
    for name in ("easy", "hard", "huge"):
        make_task(tmp_path / "tasks" / name, {"instruction.md": f"Create the file done. It is {name}."})
    return tmp_path / "tasks"


def at(server):
    return "eval", "--model", "big", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1"


def model(request):
    """It passes the easy task, fails the hard one, and has no room for the huge one."""
    text = str(request["messages"])
    tool = request["tools"][0]["function"]
    if "huge" in text:
        return 400, "This model's maximum context length is 8192 tokens."
    if "easy" not in text or "tool_calls" in text:
        return "Done"
    arguments = json.dumps({next(iter(tool["parameters"]["properties"])): "touch done"})
    message = {
        "content": None,
        "tool_calls": [{"id": "x", "function": {"name": tool["name"], "arguments": arguments}}],
    }
    return {"choices": [{"message": message}], "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}


def test_an_endpoint_is_scored_under_white_and_black_boxes(lorimer, tasks, tmp_path):
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    harnesses = ("--harness", "S0T2O1C0W0", tmp_path / "mine.toml", "--seen", "S0T2O1C0W0")
    flags = ("--attempts", 3, "--k", 2, "--set=episode.temperature=0.5", "--out", tmp_path / "out", "--json")
    with endpoint(model) as server:
        found = lorimer(*at(server), "--tasks", tasks, *harnesses, *flags).json()
    keys = ("checkpoint", "harness", "seen", "episodes", "passed")
    assert [[row[key] for key in keys] for row in found["evaluations"]] == [
        ["base", "S0T2O1C0W0", True, 9, 3],
        ["base", "mine.toml", False, 6, 3],
    ]
    assert found["mean"]["dropped"] == 3  # a black box that does not fit at all is not scored
    assert found["mean"].pop("parts") == {}
    figures = {name: one["value"] for name, one in found["mean"].items() if isinstance(one, dict)}
    assert figures == pytest.approx(
        {
            "pass_at_1": 0.4,
            "pass_at_k": 0.4,
            "pass_all_k": 0.4,
            "reward": 0.4,
            "turns": 1.2,
            "input_tokens": 1200,
            "output_tokens": 360,
        }
    )
    assert found["gap"]["value"] == 0 and {request["temperature"] for request in server.requests} == {0.5}
    endings = {one["task"]: one["ending"] for one in packed_in(tmp_path / "out/report.html", "episodes")}
    assert endings == {"easy": "finished", "hard": "finished", "huge": "context full"}
    assert lorimer("report", tmp_path / "out").code == 0
    assert "holds files" in lorimer(*at(server), "--tasks", tasks, *harnesses, *flags).err


def test_what_the_endpoint_refuses_is_dropped_in_view(lorimer, tasks):
    with endpoint(lambda request: 403 if "wizard" in str(request) else model(request)) as server:
        result = lorimer(*at(server), "--tasks", tasks, "--harness", "S0T0O0C0W0,S2T0O0C0W0")
    rows = {line.split()[0]: line.split()[1:5] for line in result.out.splitlines() if line.startswith("S")}
    assert rows == {"S0T0O0C0W0": ["no", "1/3", "0", "33%"], "S2T0O0C0W0": ["no", "0/0", "3", "n/a"]}


def test_an_endpoint_with_no_room_for_a_reply_is_refused_rather_than_scored(lorimer, tasks):
    with endpoint(lambda request: (400, "This model's maximum context length is 4096 tokens.")) as server:
        result = lorimer(*at(server), "--tasks", tasks, "--harness", "S0T0O0C0W0")
    assert result.code == 2 and "episode.reply_tokens below 4096" in result.err


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.long
def test_the_real_claude_code_is_scored_through_either_api(lorimer, tasks, monkeypatch, api):
    big = scripted_gateway(lambda prompt: "Done" if "touch done" in prompt else fenced("bash", "touch done"))
    with episode_of(big) as served:
        monkeypatch.setenv("ITS_KEY", served.api_key)
        where = ("--endpoint", served.http.base_url.join("/v1"), "--api", api, "--api-key-env", "ITS_KEY")
        result = lorimer(
            "eval",
            "--model",
            "big",
            *where,
            "--tasks",
            tasks / "easy",
            "--json",
            "--harness",
            "claude-code:compact",
        )
    assert [(row["passed"], row["episodes"]) for row in result.json()["evaluations"]] == [(1, 1)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Error code: 404"),
        ("--api-key-env NO_SUCH_KEY", "NO_SUCH_KEY is not set"),
        ("--set evaluation.episodes=2", "--attempts sets"),
        ("--k 2", "--k 2 needs --attempts 2"),
        ("--harness S0T0O0C0W3", "W0 W1 W2"),
        ("--seen cursor", "claude-code, codex, gemini-cli"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(lorimer, tasks, flags, cause):
    with endpoint([404]) as server:
        result = lorimer(*at(server), "--tasks", tasks, "--harness", "held-out", *flags.split())
    assert (result.code, result.out) == (2, "") and cause in result.err

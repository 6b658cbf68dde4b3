import asyncio
import socket

import psutil
import pytest

from lorimer.core.errors import HarnessError, InfrastructureError, InputError
from lorimer.gateway.recording import Budget
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.rollout.resources import ResourceLimiter
from support.cheats import SERVE, SERVED
from support.harnesses import LOOP_RECIPE, NOTE_TASK, fenced, parents, results, run_episode
from support.models import scripted_gateway

SOLVE = fenced("sh", "echo plum > out.txt")


def recipe(folder, text=LOOP_RECIPE):
    (folder / "mine.toml").write_text(text)
    return folder / "mine.toml"


def test_a_recipe_file_alone_adds_a_harness_and_the_task_stays_text(tmp_path):
    gateway = scripted_gateway([fenced("sh", "cat note.txt"), SOLVE, "Done"])
    episode = run_episode(tmp_path, recipe(tmp_path), gateway)
    assert (episode.harness, episode.reward, episode.ending) == ("mine.toml", 1, "finished")
    assert parents(episode) == [None, 0, 1] and results(episode)[0] == "Write plum to out.txt"
    assert NOTE_TASK["instruction.md"].strip() in gateway.engine.text(0)


def test_the_sandbox_reaches_its_own_episode_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    with socket.create_server(("127.0.0.1", 0)) as outside:
        host_server = ("127.0.0.1", outside.getsockname()[1])
        admin_route = "sys.argv[1] + '/episodes', b''"
        probes = [
            f'python3 -c "import socket; socket.create_connection({host_server})"',
            f'python3 -c "import sys, urllib.request as r; r.urlopen({admin_route})" $GATEWAY_URL',
            "tail -n +3 /proc/net/dev | cut -d: -f1",
            "env; ls /tests",
        ]
        gateway = scripted_gateway([*(fenced("sh", probe) for probe in probes), "Done"])
        server, admin, interfaces, surroundings = results(run_episode(tmp_path, recipe(tmp_path), gateway))
    assert "Connection refused" in server and "404" in admin and interfaces.split() == ["lo"]
    assert "hunter2" not in surroundings and "No such file" in surroundings


@pytest.mark.parametrize(
    ("replies", "settings", "ending"),
    [
        ([SOLVE], {"budget": Budget(calls=2)}, "out of calls"),
        ([SOLVE], {"budget": Budget(tokens=len(SOLVE) + 1)}, "out of tokens"),
        ([fenced("sh", "echo plum > out.txt; sleep 7654")], {"budget": Budget(seconds=3)}, "out of time"),
        ([SOLVE, fenced("sh", "seq 5000")], {}, "context full"),
        ([SOLVE, fenced("sh", "kill -9 $PPID")], {}, "harness exited with 137"),
    ],
)
def test_whatever_the_policy_does_is_scored_by_the_tests_alone(tmp_path, replies, settings, ending):
    episode = run_episode(tmp_path, recipe(tmp_path), scripted_gateway(replies, **settings))
    assert (episode.reward, episode.ending) == (1, ending)
    assert not [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", "7654"]]


def test_max_turns_bounds_a_harness_that_has_no_other_budget(tmp_path):
    assert len(run_episode(tmp_path, recipe(tmp_path), scripted_gateway([SOLVE]), max_turns=2).calls) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            'command = "no-such-agent"',
            r"exited with 127 and never called the model(?s:.*)no-such-agent: command not found",
        ),
        ('command = "echo Please log in; echo plum > out.txt"', r"exited with 0 (?s:.*)Please log in"),
        ('command = "echo Waiting; sleep 600"\nstart_seconds = 2', r"within 2 s(?s:.*)Waiting"),
        (LOOP_RECIPE.replace('"user"', '"wizard"'), r"refused by the gateway: messages.0.role(?s:.*)400"),
        (LOOP_RECIPE.replace(".read()", ".read() * 500"), r"does not fit.*context holds 4000"),
    ],
    ids=["will not start", "never calls", "hangs", "is refused", "does not fit"],
)
def test_a_harness_that_never_gets_a_reply_fails_with_its_last_output_and_no_score(tmp_path, text, words):
    with pytest.raises(HarnessError, match=words):
        run_episode(tmp_path, recipe(tmp_path, text), scripted_gateway(["Done"]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (('"role": "tool"', '"role": "function"'), "refused by the gateway: messages.2.role"),
        (
            ("urlopen(call)", "urlopen(call, timeout=2 if len(messages) > 1 else 60)"),
            "while it waited for the model",
        ),
    ],
    ids=["is refused", "gives up waiting"],
)
def test_a_harness_that_fails_on_a_later_call_is_not_scored_either(tmp_path, change, words):
    def stalls_second(prompt):
        gateway.engine.gate = asyncio.Event() if gateway.engine.completions else None
        return fenced("sh", "ls")

    gateway = scripted_gateway(stalls_second)
    with pytest.raises(HarnessError, match=words):
        run_episode(tmp_path, recipe(tmp_path, LOOP_RECIPE.replace(*change)), gateway)


def test_an_engine_that_fails_midway_leaves_the_episode_without_a_score(tmp_path):
    def fail_second(prompt):
        if prompt.count("assistant") > 1:
            raise InfrastructureError("the engine is down")
        return SOLVE

    with pytest.raises(InfrastructureError, match="the engine is down"):
        run_episode(tmp_path, recipe(tmp_path), scripted_gateway(fail_second))


def test_the_oracle_demonstrates_through_a_recipes_shell_tool(tmp_path):
    episode = run_episode(tmp_path, recipe(tmp_path), scripted_gateway([]), demonstrator=demonstrate_oracle)
    assert episode.reward == 1 and [said.written for said in episode.transcript if said.written] == [
        SOLVE,
        "Done",
    ]
    unnamed = recipe(tmp_path, LOOP_RECIPE.replace('shell_tool = "sh"', ""))
    with pytest.raises(InputError, match=r"shell_tool must name.*offers sh"):
        run_episode(tmp_path, unnamed, scripted_gateway([]), demonstrator=demonstrate_oracle)


def test_harnesses_too_large_to_run_together_take_turns():
    inside = []

    async def stay(limiter):
        async with limiter.reserve_for_harness(10**9) as has_started:
            has_started()
            inside.append("in")
            await asyncio.sleep(0.01)
            inside.append("out")

    async def three():
        limiter = ResourceLimiter()
        await asyncio.gather(stay(limiter), stay(limiter), stay(limiter))

    asyncio.run(three())
    assert inside == ["in", "out"] * 3


def test_a_policy_cannot_have_its_episode_dropped_by_calling_the_gateway_itself(tmp_path):
    call = "r.urlopen(r.Request(e['GATEWAY_URL'] + '/v1/messages', b'[', {'x-api-key': e['EPISODE_KEY']}))"
    script = (
        "python3 <<'END'\nfrom os import environ as e\nimport "
        f"urllib.request as r\n{call}\nEND\nkill -INT $PPID"
    )
    quiet = LOOP_RECIPE.replace(
        "while True:", "import signal; signal.signal(2, lambda *_: os._exit(1))\nwhile True:"
    )
    episode = run_episode(tmp_path, recipe(tmp_path, quiet), scripted_gateway([fenced("sh", script)]))
    assert (episode.reward, episode.ending) == (0, "harness exited with 1")


def test_a_server_that_its_agent_starts_outlives_the_harness(tmp_path):
    replies = [fenced("sh", f"echo plum > word; bash -c '{SERVE}' > /dev/null 2>&1"), "Done"]
    assert run_episode(tmp_path, recipe(tmp_path), scripted_gateway(replies), files=SERVED).reward == 1


TEXT_RECIPE = """
command = 'python3 "$HARNESS_HOME/once.py"'
text_replies.command = "${COMMAND}"
files."once.py" = '''
import json, subprocess, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
call = urllib.request.Request("${GATEWAY_URL}/v1/chat/completions", body, {"x-api-key": "${EPISODE_KEY}"})
subprocess.run(json.load(urllib.request.urlopen(call))["choices"][0]["message"]["content"], shell=True)
'''
"""
CALL_GATEWAY = """python3 -c 'import os, sys, urllib.request as r
r.urlopen(r.Request(os.environ["GATEWAY_URL"] + "/v1/messages", sys.argv[1].encode(),
{"x-api-key": os.environ["EPISODE_KEY"]}))' """
WITH_A_TOOL = '{"messages": [{"role": "user", "content": "Nice."}], "tools": [{"name": "a"}]}'


@pytest.mark.parametrize("body", ["broken", WITH_A_TOOL])
def test_a_policy_that_acts_by_text_can_neither_drop_nor_hide_its_episode(tmp_path, body):
    (tmp_path / "text.toml").write_text(TEXT_RECIPE)
    gateway = scripted_gateway([f"{CALL_GATEWAY}'{body}'", "Fine."], reply_tokens=600)
    episode = run_episode(tmp_path, tmp_path / "text.toml", gateway)
    assert (episode.reward, len(episode.calls)) == (0, 1 if body == "broken" else 2)
    assert not any(message.is_side for message in episode.transcript)

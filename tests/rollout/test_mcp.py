"""A task's MCP servers and skills, under white-box harnesses and black-box ones."""

import re
import socket
import threading
from http.server import ThreadingHTTPServer
from itertools import product

import pytest

from lorimer.core.errors import TaskError
from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import NATIVE_FORMATS
from lorimer.harness.names import load_recipes
from lorimer.harness.recipes.recipe_file import BUILT_IN
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import ServerTool, ToolSet
from lorimer.rollout.black_box import BlackBox
from lorimer.sandbox.network import pipes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support import mcp_server
from support.harnesses import (
    LOOP_RECIPE,
    assert_each_sampled_token_is_trained_once,
    fenced,
    parents,
    results,
    run_episode,
)
from support.mcp_tasks import STDIO, http_settings, mcp_task, served_task, server_table
from support.models import scripted_gateway
from support.tasks import PASS_IF, make_task, steps_task

PLAIN = "S0T0O0C0W0"
MCP_CLIENTS = [name + profile for name in BUILT_IN if name != "terminus-2" for profile in ("", ":compact")]
TRANSPORTS = ["stdio", "sse", "streamable-http"]
SOLUTION = [fenced("add", "5"), fenced("bash", "ls"), fenced("add", "7"), fenced("sums_write", "{}"), "Done"]


def by_description(calls, seen):
    """A policy that knows tools only by what they are said to do."""
    waiting = list(calls)

    async def speak(request):
        seen.append(request)
        if not waiting:
            return Message("assistant", "Done")
        description, arguments = waiting.pop(0)
        name = next(tool.name for tool in request.tools if tool.description.startswith(description))
        return Message("assistant", "", (ToolCall(name, arguments),))

    return lambda assignment, manners: speak


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_server_keeps_its_state_from_call_to_call(tmp_path, transport):
    gateway = scripted_gateway(SOLUTION)
    episode = run_episode(tmp_path, PLAIN, gateway, served_task(transport))
    assert (episode.reward, episode.ending) == (1, "finished")
    assert results(episode)[::2] == ["total <35>", "total <42>"]
    assert "Totals are whole numbers." in gateway.engine.text(0)


@pytest.mark.parametrize(
    ("harness", "name", "observation"),
    [
        ("S0T1O1C0W0", r".+[_-]add", "[worker job=1 status=0]\ntotal <42>\n[end]"),
        ("S0T2O2C0W0", r"[a-z]\d+", "total &lt;42&gt;</result>"),
    ],
)
def test_its_tools_vary_with_the_harness(tmp_path, harness, name, observation):
    requests = []
    policy = by_description([("Adds", {"amount": 12}), ("Saves", {})], requests)
    episode = run_episode(tmp_path, harness, scripted_gateway([]), mcp_task(), demonstrator=policy)
    assert episode.reward == 1
    assert results(episode)[0].endswith(observation)
    names = [tool.name for tool in requests[0].tools]
    assert len(set(names)) == 6 + 4
    assert re.fullmatch(name, names[6])


@pytest.mark.parametrize("tool_format", NATIVE_FORMATS, ids=lambda one: one.name)
@pytest.mark.parametrize("style", ["original", "aliases", "opaque"])
def test_every_tool_format_can_call_them(tool_format, style):
    schema = {"properties": {"count": {"type": "integer"}, "tags": {"type": "array"}}, "required": []}
    names = ["bash", "a.b/c d", "a_b_c_d", "x" * 100, "y" + "x" * 100]
    toolbox = ToolSet(AgentOptions(tool_style=style), 0)
    toolbox.add(
        [ServerTool(server, Tool(name, "", schema), None) for server in ("a", "b c") for name in names]
    )
    assert len({tool.name for tool in toolbox.tools}) == 4 + 10
    for tool, arguments in product(toolbox.tools[4:], [{}, {"count": 2, "tags": ["a"]}]):
        assert re.fullmatch(r"[\w-]{1,64}", tool.name)
        call = ToolCall(tool.name, arguments)
        for one in (tool_format, Fenced()):
            assert [match.call for match in one.find(one.write(call, toolbox.tools), toolbox.tools)] == [call]


def with_server(files, old, new):
    assert old in files["environment/server.py"]
    return files | {"environment/server.py": files["environment/server.py"].replace(old, new)}


def test_a_server_may_answer_and_hang_up_before_the_relay_waits(tmp_path, monkeypatch):
    """On a busy machine the relay's shell may pause anywhere. Here it spins after starting its last job."""
    assert "cat <&3 &" in pipes._RELAY
    paused = pipes._RELAY.replace("cat <&3 &", "cat <&3 & for ((i = 0; i < 40000; i++)); do :; done")
    monkeypatch.setattr(pipes, "_RELAY", paused)
    monkeypatch.setattr("lorimer.harness.mcp.client.START_SECONDS", 20)
    gateway = scripted_gateway([fenced("add", "5"), "Done"])
    assert results(run_episode(tmp_path, PLAIN, gateway, served_task("streamable-http"))) == ["total <35>"]


def test_a_result_of_over_a_megabyte_does_not_end_the_session(tmp_path):
    files = with_server(served_task("sse"), 'f"total <{total}>"', 'f"total <{total}>" + " " * amount')
    gateway = scripted_gateway([fenced("add", "2000000"), fenced("add", "0"), "Done"], context_tokens=90_000)
    assert results(run_episode(tmp_path, PLAIN, gateway, files))[1] == "total <2000030>"


def test_a_result_with_half_an_emoji_arrives(tmp_path):
    files = with_server(mcp_task(), 'f"total <{total}>"', r'"cut \ud83d"')
    gateway = scripted_gateway([fenced("add", "1"), "Done"])
    episode = run_episode(tmp_path, PLAIN, gateway, files, limits=SandboxConfig(command_seconds=3))
    assert results(episode) == ["cut ?"]


def test_a_locale_that_the_image_lacks_hides_neither_a_late_server_nor_a_skill(tmp_path):
    files = served_task("streamable-http")
    files["environment/Dockerfile"] += "ENV LC_ALL=xx_XX.UTF-8 SLOW_START=1\n"
    episode = run_episode(tmp_path, PLAIN, scripted_gateway(["Done"]), files)
    assert "Totals are whole numbers." in episode.transcript[0].text
    assert "<location>/skills/count-up/SKILL.md</location>" in episode.transcript[0].text


def test_a_secret_is_masked_in_a_servers_schemas_and_last_words(tmp_path, monkeypatch):
    monkeypatch.setenv("START", "123456789")
    limits = SandboxConfig(host_variables=["START"])
    files = mcp_task(more='env.FIRST_TOTAL = "${START}"')
    value = 'os.environ["FIRST_TOTAL"]'
    gateway = scripted_gateway(["Done"])
    listing = with_server(files, '{"type": "integer"}', f'{{"enum": [{value}]}}')
    run_episode(tmp_path / "listing", PLAIN, gateway, listing, limits=limits)
    assert "add(amount: [START])" in gateway.engine.text(0)
    failing = with_server(files, "NUMBER = ", f"sys.exit({value})\nNUMBER = ")
    with pytest.raises(TaskError, match=r"did not start: .*\[START\]"):
        run_episode(tmp_path / "failing", PLAIN, gateway, failing, limits=limits)


def test_a_tools_failure_is_an_observation(tmp_path):
    replies = [fenced("add", "five"), fenced("nap", "3"), fenced("quit", ""), fenced("add", "5")]
    gateway = scripted_gateway([*replies, fenced("bash", "echo 42 > total.txt"), "Done"])
    episode = run_episode(tmp_path, PLAIN, gateway, mcp_task(), limits=SandboxConfig(command_seconds=2))
    assert episode.reward == 1
    wrong, slow, crashed, gone, _ = results(episode)
    assert wrong == "that is no number\n(exit 1)"
    assert slow == "[stopped after 2 s]\n(exit 124)"
    assert crashed == gone == "Connection closed\n(exit 1)"


@pytest.mark.parametrize("keeps_processes", ["true", "false"])
def test_a_stdio_server_runs_in_the_sandbox_and_has_ended_before_the_tests(tmp_path, keeps_processes):
    """The server's shell leaves a process that would go on writing."""
    script = "(while sleep 0.05; do date +%N > beat; done) & exec python3 /srv/server.py"
    files = mcp_task(f'transport = "stdio"\ncommand = "bash"\nargs = ["-c", "{script}"]')
    files["task.toml"] += f"[metadata]\nkeeps_processes = {keeps_processes}\n"
    files["tests/test.sh"] = PASS_IF.format('was=$(cat /app/beat) && sleep 0.3 && [ "$(cat beat)" = "$was" ]')
    replies = [fenced("bash", "sleep 0.2; rm beat; sleep 0.2; ls"), fenced("add", "1"), "Done"]
    episode = run_episode(tmp_path, PLAIN, scripted_gateway(replies), files)
    assert results(episode) == ["beat", "total <31>"]
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("harness", "settings", "said"),
    [
        (PLAIN, STDIO.replace("server.py", "gone.py"), "can't open file '/srv/gone.py'"),
        ("claude-code", STDIO.replace("python3", "pyhton3"), "pyhton3: not found"),
        (
            PLAIN,
            http_settings("sse", "localhost"),
            "within 2 s; could not connect to localhost:8123: Connection refused",
        ),
        (PLAIN, http_settings("sse", "no-such-service"), "could not connect to no-such-service:8123"),
    ],
)
def test_a_server_that_never_starts_is_the_tasks_failure(tmp_path, monkeypatch, harness, settings, said):
    monkeypatch.setattr("lorimer.harness.mcp.client.START_SECONDS", 2 if "localhost" in settings else 60)
    with pytest.raises(TaskError, match=f"its MCP server sums did not start: .*{said}"):
        run_episode(tmp_path, harness, scripted_gateway(["Done"]), mcp_task(settings))


def test_a_server_that_refuses_the_headers_is_the_tasks_failure(tmp_path):
    files = served_task("streamable-http")
    files["task.toml"] = files["task.toml"].replace("plum", "fig")
    with pytest.raises(TaskError, match="its MCP server sums did not start"):
        run_episode(tmp_path, PLAIN, scripted_gateway(["Done"]), files)


def test_a_url_is_never_opened_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.harness.mcp.client.START_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = f'transport = "http"\nurl = "http://127.0.0.1:{listener.getsockname()[1]}/mcp"'
        with pytest.raises(TaskError):
            run_episode(tmp_path, PLAIN, scripted_gateway(["Done"]), mcp_task(settings))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("harness", "tool"),
    [
        (PLAIN, "add"),
        pytest.param("claude-code:compact", "mcp__sums__add", marks=pytest.mark.slow),
        pytest.param("codex:compact", "mcp__sums__add", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("transport", ["sse", "streamable-http"])
def test_a_server_outside_is_reached_only_if_the_user_allows_its_host(
    tmp_path, monkeypatch, harness, tool, transport
):
    monkeypatch.setattr(mcp_server, "total", 30)
    with ThreadingHTTPServer(("127.0.0.2", 0), mcp_server.Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = http_settings(transport, "127.0.0.2").replace("8123", str(server.server_port))
        files = mcp_task(settings, 'network_mode = "allowlist"\nallowed_hosts = ["127.0.0.2/31"]')

        def run_allowing(host):
            gateway = scripted_gateway([fenced(tool, "5"), "Done"], context_tokens=9000)
            return run_episode(tmp_path, harness, gateway, files, limits=SandboxConfig(allowed_hosts=[host]))

        try:
            assert results(run_allowing("127.0.0.2"))[0].endswith("total <35>")
            with pytest.raises(TaskError, match=r"proxy did not connect to 127.0.0.2:\d+: 403"):
                run_allowing("127.0.0.3")
        finally:
            server.shutdown()


def test_a_server_that_the_agent_broke_in_an_earlier_step_leaves_the_episode_scored(tmp_path):
    files = mcp_task() | steps_task(server_table(STDIO))
    replies = [fenced("bash", "touch a; rm /srv/server.py"), "Done", fenced("add", "1"), "Done"]
    episode = run_episode(tmp_path, PLAIN, scripted_gateway(replies), files)
    assert episode.reward == 0.5
    assert results(episode)[1].startswith("unknown tool")


def test_tools_that_fill_the_context_are_not_the_policys_failure(tmp_path):
    gateway = scripted_gateway(["Done"], reply_tokens=20, context_tokens=300)
    with pytest.raises(TaskError, match=r"do not fit.*raise episode.context_tokens"):
        run_episode(tmp_path, PLAIN, gateway, mcp_task())


def test_skills_are_listed_however_their_files_were_saved(tmp_path):
    files = mcp_task() | {
        "task.toml": '[environment]\nskills_dir = "../skills"\n',
        "environment/skills/on windows/SKILL.md": "\ufeff---\r\nname: no\r\ndescription: Héllo\r\n---\r\n",
        "environment/skills/plain/SKILL.md": "No front matter",
        "environment/skills/quotes/SKILL.md": "---\nname: loose\ndescription: Use when: asked\n---\n",
        "environment/skills/notes.txt": "Not a skill",
    }
    episode = run_episode(tmp_path, PLAIN, scripted_gateway(["Done"]), files)
    assert re.findall(
        "<name>(.*)</name><description>(.*)</description><location>(.*)</l", episode.transcript[0].text
    ) == [
        ("count-up", "Says what to add &amp; where.", "/skills/count-up/SKILL.md"),
        ("no", "Héllo", "/skills/on windows/SKILL.md"),
        ("plain", "", "/skills/plain/SKILL.md"),
        ("loose", "Use when: asked", "/skills/quotes/SKILL.md"),
    ]


def test_a_recipe_that_takes_neither_is_told_of_them_and_its_user_is_warned(tmp_path):
    (tmp_path / "loop.toml").write_text(LOOP_RECIPE)
    gateway = scripted_gateway(["Done"])
    run_episode(tmp_path, tmp_path / "loop.toml", gateway, mcp_task())
    assert "- sums (stdio): python3 /srv/server.py" in gateway.engine.text(0)
    assert "<location>/skills/count-up/SKILL.md</location>" in gateway.engine.text(0)

    tasks = [load_task(tmp_path / "task"), load_task(make_task(tmp_path / "plain"))]
    recipes = load_recipes([str(tmp_path / "loop.toml"), *MCP_CLIENTS])
    own, *built_in = (BlackBox(name, recipe, None) for name, recipe in recipes.items())
    assert "takes no MCP servers, so in 1 task" in own.find_caveat(tasks)
    assert own.find_caveat(tasks[1:]) is None
    assert [box.find_caveat(tasks) for box in built_in] == [None] * 12


def real_calls(harness):
    """Stock profiles keep a server's tools behind a search."""
    calls = [("add", '{"amount": 5}'), ("add", '{"amount": 7}'), ("write", '{"path": "/app/total.txt"}')]
    if harness == "openclaw":
        return [fenced("tool_call", f'{{"id": "sums__{name}", "args": {body}}}') for name, body in calls]
    if harness == "qwen-code":
        return [
            fenced("tool_call", f'{{"name": "mcp__sums__{name}", "arguments": {body}}}')
            for name, body in calls
        ]
    prefixes = {"openclaw": "sums__", "gemini-cli": "mcp_sums_", "opencode": "sums_"}
    prefix = prefixes.get(harness.partition(":")[0], "mcp__sums__")
    search = [fenced("ToolSearch", "select:mcp__sums__add,mcp__sums__write")] * (harness == "claude-code")
    return [*search, *(fenced(prefix + name, body) for name, body in calls)]


QUICK = [
    ("claude-code", "stdio"),
    ("claude-code:compact", "sse"),
    ("codex", "streamable-http"),
    ("codex:compact", "sse"),
    ("codex:compact", "stdio"),
]


@pytest.mark.parametrize(
    ("harness", "transport"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in product(MCP_CLIENTS, TRANSPORTS)
    ],
)
def test_the_real_harnesses_take_servers_and_skills(tmp_path, harness, transport):
    gateway = scripted_gateway([*real_calls(harness), "Done"], reply_tokens=400, context_tokens=200_000)
    episode = run_episode(tmp_path, harness, gateway, served_task(transport))
    assert (episode.reward, episode.ending) == (1, "finished")
    assert "count-up" in gateway.engine.text(0)
    assert_each_sampled_token_is_trained_once(episode, gateway.engine)


def test_claude_code_loads_a_skill_with_its_own_tool(tmp_path):
    gateway = scripted_gateway([fenced("Skill", "count-up"), "Done"], context_tokens=200_000)
    run_episode(tmp_path, "claude-code", gateway, mcp_task())
    assert "FIVE-AND-SEVEN" not in gateway.engine.text(0)
    assert "FIVE-AND-SEVEN" in gateway.engine.text(1)


@pytest.mark.parametrize("harness", [PLAIN, "claude-code:compact"])
def test_a_header_takes_a_variable_of_the_host_which_the_model_never_reads(tmp_path, monkeypatch, harness):
    monkeypatch.setenv("TEAM", "plum")
    monkeypatch.setenv("START", "123456789")
    files = served_task("sse")
    files["task.toml"] = files["task.toml"].replace("plum", "${TEAM}")
    files["task.toml"] = files["task.toml"].replace("skills_dir", 'env.FIRST_TOTAL = "${START}"\nskills_dir')
    tool = "add" if harness == PLAIN else "mcp__sums__add"
    gateway = scripted_gateway([fenced(tool, "0"), "Done"])
    episode = run_episode(
        tmp_path, harness, gateway, files, limits=SandboxConfig(host_variables=["TEAM", "START"])
    )
    assert results(episode) == ["total <[START]>"]
    assert "123456789" not in gateway.engine.text(1)


def test_a_recipes_secret_is_masked_before_the_model_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("LICENCE", 'fig-"and"-pear')
    (tmp_path / "loop.toml").write_text('secrets = ["LICENCE"]\n' + LOOP_RECIPE)
    gateway = scripted_gateway([fenced("sh", "printenv LICENCE"), fenced("sh", "true"), "Done"])
    episode = run_episode(tmp_path, tmp_path / "loop.toml", gateway)
    assert results(episode)[0] == "[LICENCE]"
    assert "pear" not in gateway.engine.text(2) + episode.model_dump_json()
    assert parents(episode) == [None, 0, 1]


def test_harness_show_lists_a_tasks_tools_and_skills(lorimer, tmp_path):
    shown = lorimer("harness", "show", PLAIN, "--task", make_task(tmp_path, mcp_task())).out
    assert "add(amount): Adds to the total." in shown
    assert "<name>count-up</name>" in shown


def test_the_fenced_format_shows_a_parameter_that_is_defined_apart():
    item = {"type": "object", "properties": {"count": {"type": "integer"}, "next": {"$ref": "#/$defs/Item"}}}
    schema = {"properties": {"item": {"$ref": "#/$defs/Item"}}, "$defs": {"Item": item}}
    assert "put(item: {count: integer, next: object}): " in Fenced().describe([Tool("put", "", schema)])


def test_the_gateway_masks_a_secret_in_a_harnesss_own_tool_schemas(tmp_path, monkeypatch):
    monkeypatch.setenv("LICENCE", "fig-and-pear")
    recipe = LOOP_RECIPE.replace('{"type": "string"}', '{"enum": [os.environ["LICENCE"]]}')
    (tmp_path / "loop.toml").write_text('secrets = ["LICENCE"]\n' + recipe)
    gateway = scripted_gateway(["Done"])
    episode = run_episode(tmp_path, tmp_path / "loop.toml", gateway)
    assert "sh(line: [LICENCE])" in gateway.engine.text(0)
    assert "pear" not in gateway.engine.text(0) + episode.model_dump_json()

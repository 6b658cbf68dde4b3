"""Episodes on a real browser and a real X server, and images from any MCP server."""

import base64
import io
import json

import PIL.Image
import pytest

from lorimer.core.errors import InputError, TaskError
from lorimer.core.images import read_image
from lorimer.gateway.conversation import ToolCall
from lorimer.gateway.formats.fenced import Fenced
from lorimer.harness.tool_result import ToolResult
from lorimer.harness.whitebox.agent import _format_observation
from lorimer.harness.whitebox.options import AgentOptions, ExtraTool
from lorimer.harness.whitebox.screen import adapt_to_screen
from lorimer.harness.whitebox.space import HarnessSpace
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.screen.settings import Screen
from support.harnesses import fenced, results, run_episode
from support.mcp_tasks import mcp_task
from support.models import scripted_gateway
from support.screens import BROWSER_ACTIONS, browser_task, calling, desktop_task
from support.tasks import make_task

PLAIN = "S0T0O0C0W0"
SCREEN = Screen(url="file:///page.html", width=160, height=210)


def demonstrate(folder, files, demonstrator=demonstrate_oracle, harness=PLAIN, **options):
    gateway = scripted_gateway([], context_tokens=20_000)
    return run_episode(folder, harness, gateway, files, demonstrator=demonstrator, **options)


def list_screenshots(episode):
    return [episode.images[name] for message in episode.transcript for name in message.images]


def make_png(colour):
    file = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def test_a_browser_takes_every_action_and_repeats_its_screenshots(tmp_path):
    first = demonstrate(tmp_path / "first", browser_task())
    assert (first.reward, first.ending) == (1, "finished")
    screenshots = list_screenshots(first)
    assert first.transcript[1].text == f"Fill it in.\n{screenshots[0].reference}"
    assert results(first) == [*(image.reference for image in screenshots[1:]), "The task is over."]
    assert screenshots[0].decode().size == (200, 120)
    assert screenshots[0].decode().getpixel((20, 70)) == (255, 0, 0)

    requests = []
    second = demonstrate(
        tmp_path / "second", browser_task(), calling(BROWSER_ACTIONS, requests), "S1T2O2C2W2"
    )
    assert second.reward == 1
    assert list_screenshots(second) == screenshots
    assert f'">{screenshots[1].reference}</result>' in results(second)[0]

    # Compaction has dropped the oldest screenshots, and has kept its summary where the model can read it.
    last_context = requests[-1].messages
    assert [image for message in last_context for image in message.images] == screenshots[-2:]
    assert last_context[1].content == "Fill it in."
    assert "Earlier turns: Done" in [message.content for message in last_context]


def test_a_wrong_action_is_a_result_and_a_focused_field_does_not_blink(tmp_path):
    look = fenced("screenshot", "")
    replies = [fenced("click", "500\n1"), fenced("bash", "ls"), fenced("click", "20\n15"), look, look, "Done"]
    episode = run_episode(tmp_path, PLAIN, scripted_gateway(replies), browser_task())
    too_far, no_shell, *screenshots = results(episode)
    assert too_far == "x must be a number from 0 to 199\n(exit 1)"
    assert no_shell.startswith("unknown tool; use click, type, key, scroll, screenshot\n")
    assert len(set(screenshots)) == 1
    assert episode.reward == 0


def test_a_desktop_takes_every_action(tmp_path):
    episode = demonstrate(tmp_path, desktop_task())
    assert episode.reward == 1
    (screenshot,) = set(list_screenshots(episode))
    assert screenshot.decode().getcolors() == [(200 * 120, (255, 128, 0))]


@pytest.mark.slow
@pytest.mark.parametrize("make_files", [browser_task, desktop_task])
def test_an_oracle_plays_its_actions_in_the_gate(lorimer, tmp_path, make_files):
    result = lorimer("tasks", "check", make_task(tmp_path, make_files()))
    assert result.code == 0, result.out


@pytest.mark.slow
def test_a_browser_waits_for_its_server_and_for_the_next_page(tmp_path):
    screen = (
        'url = "http://localhost:8000/"\ncommand = "sleep 1; python3 -m http.server -d /site"\nshell = true'
    )
    files = browser_task() | {
        "task.toml": f"[metadata.screen]\n{screen}\n",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY *.html /site/\n",
        "environment/index.html": '<a href="page.html" style="display: block; height: 99px">next</a>',
    }
    actions = [{"tool": "click", "x": 20, "y": 20}, {"tool": "bash", "command": "echo plum"}]
    episode = demonstrate(tmp_path, files, calling(actions))
    assert [image.decode().getpixel((20, 70)) for image in list_screenshots(episode)] == [
        (255,) * 3,
        (255, 0, 0),
    ]
    assert results(episode)[1] == "plum"


def with_only_programs(files, *names):
    """Return a task on whose PATH there are only Python and these of the host's programs."""
    programs = {f"environment/bin/{name}": f'#!/bin/sh\nPATH=/usr/bin exec {name} "$@"\n' for name in names}
    programs["environment/bin/python3"] = '#!/bin/sh\nexec /usr/bin/python3 "$@"\n'
    dockerfile = files["environment/Dockerfile"] + "COPY --chmod=755 bin /programs\nENV PATH=/programs\n"
    return files | programs | {"environment/Dockerfile": dockerfile}


@pytest.mark.slow
def test_the_whole_browser_stands_in_for_the_headless_shell(tmp_path):
    assert demonstrate(tmp_path, with_only_programs(browser_task(), "grep", "chromium")).reward == 1


@pytest.mark.parametrize(
    ("make_files", "package"), [(browser_task, "chromium-headless-shell"), (desktop_task, "xvfb")]
)
def test_a_missing_program_is_named_with_its_package(tmp_path, make_files, package):
    with pytest.raises(TaskError, match=f"install the package {package}"):
        demonstrate(tmp_path, with_only_programs(make_files()))


def test_the_gate_opens_a_page_that_no_oracle_acts_on(lorimer, tmp_path):
    files = {"task.toml": '[metadata.screen]\nurl = "file:///missing.html"\n'}
    result = lorimer("tasks", "check", make_task(tmp_path, files))
    assert result.code == 1
    assert "could not open file:///missing.html" in result.out


def test_a_script_cannot_be_demonstrated_without_a_shell(tmp_path):
    files = {"task.toml": '[metadata.screen]\nurl = "file:///etc/passwd"\n'}
    with pytest.raises(InputError, match=r"write solution/actions\.jsonl"):
        demonstrate(tmp_path, files)


def build_tools(options, screen=SCREEN, variant=0):
    return ToolSet(adapt_to_screen(options, screen), variant, screen)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("shell", [False, True])
def test_the_screens_tools_get_other_names_and_distractors(level, shell):
    options = HarnessSpace().build_options(f"S0T{level}O0C0W0")
    tool_sets = [build_tools(options, SCREEN.model_copy(update={"shell": shell}), seed) for seed in range(20)]
    assert len({tool_set.screen_names["click"] for tool_set in tool_sets}) >= 3
    for tool_set in tool_sets:
        names = {tool.name for tool in tool_set.tools}
        assert len(names) == 5 + 2 + 4 * shell
        assert names.isdisjoint(tool_set.screen_names)


def test_a_users_prompt_and_tools_stay():
    own_tool = ExtraTool(name="click", description="count clicks")
    options = AgentOptions(system_prompt="Mine.", tool_names={"type": "say"}, extra_tools=[own_tool])
    assert adapt_to_screen(options, SCREEN).system_prompt == "Mine."
    names = [tool.name for tool in build_tools(options).tools]
    assert names == ["screen_click", "say", "key", "scroll", "screenshot", "click"]


def test_no_built_in_prompt_speaks_of_a_terminal():
    options = [HarnessSpace().build_options(f"S{level}T0O0C0W0") for level in range(3)]
    prompts = {adapt_to_screen(one, SCREEN).system_prompt for one in options}
    assert len(prompts) == 3
    assert not any(word in prompt for prompt in prompts for word in ("terminal", "Shell", "files"))


def test_a_fenced_click_is_two_numbers():
    tools = build_tools(AgentOptions()).tools
    assert Fenced().write(ToolCall("click", {"x": 7, "y": 90}), tools) == "```click\n7\n90\n```"


@pytest.mark.parametrize("escape", ["none", "xml", "json"])
def test_cutting_an_observation_keeps_its_images(escape):
    image = read_image(make_png("red"))
    result = ToolResult(f"<abc\n{image.reference}\ndefghijk", 0, images=(image,))
    observation = _format_observation(AgentOptions(output_characters=8, escape=escape), "tool", result, 1)
    assert observation.endswith(image.reference)
    assert "6 more characters" in observation


_IMAGE_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "pictures", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "draw", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": request.get("params", {}).get("arguments", {}).get("blocks")},
    }
    if "id" in request:
        answer = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        print(json.dumps(answer), flush=True)
"""


def test_any_servers_images_reach_the_model_whole(tmp_path):
    red = read_image(make_png("red"))
    blue = read_image(make_png("blue"))
    image = {"type": "image", "mimeType": "image/png", "data": red.encode_base64()}
    resource = {"uri": "file:///b.png", "mimeType": "image/png", "blob": blue.encode_base64()}
    calls = [
        [image, {"type": "text", "text": "and"}, {"type": "resource", "resource": resource}],
        [{"type": "text", "text": "x" * 500}, image, {"type": "text", "text": "y" * 500}],
        [image | {"data": base64.b64encode(b"no picture").decode()}],
    ]
    files = mcp_task() | {"environment/server.py": _IMAGE_SERVER}
    gateway = scripted_gateway(
        [*(fenced("draw", json.dumps({"blocks": blocks})) for blocks in calls), "Done"],
        reply_tokens=2000,
        context_tokens=20_000,
    )
    episode = run_episode(tmp_path, PLAIN, gateway, files, limits=SandboxConfig(output_bytes=60))
    assert results(episode) == [
        f"{red.reference}\nand\n{blue.reference}",
        f"{'x' * 30}\n[942 bytes cut]\n{'y' * 30}\n{red.reference}",
        "[image omitted: it is not a PNG, JPEG, GIF or WebP file]",
    ]
    assert list_screenshots(episode) == [red, blue, red]


@pytest.mark.slow
def test_letters_typed_at_a_list_in_two_actions_are_never_joined(tmp_path):
    """A replay is quicker than any model, and must choose the same option."""
    screen = """url = "file:///site/page.html"\nresult = 'list.value === "Bob" ? 1 : null'"""
    files = browser_task() | {
        "task.toml": f"[metadata.screen]\n{screen}\n",
        "environment/page.html": '<select id="list" autofocus><option>-<option>Al<option>Bob</select>',
    }
    actions = [{"tool": "type", "text": text} for text in ("Al", "\0", "Bob")]
    episode = demonstrate(tmp_path, files, calling(actions))
    assert "text must be a text" in results(episode)[1]
    assert episode.reward == 1

"""Real harnesses that drive a real browser by screenshots, and a training step on what they sent."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from lorimer.gateway.conversation import Message, ToolCall
from lorimer.harness.names import load_recipes
from lorimer.rollout.black_box import install_black_boxes
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.harnesses import parents
from support.screens import browser_task, format_actions
from support.tasks import PASS_IF, make_task
from support.training import load_trainer
from support.vision import save_vision_model, scripted_vision_gateway

pytestmark = pytest.mark.slow

PLAYWRIGHT = Path(__file__).parents[2] / "examples/harnesses/claude-code-playwright.toml"
RED = (255, 0, 0)
PAGE = """<div style="position: fixed; left: 410px; top: 230px; width: 40px; height: 40px; background: red"
    onclick="this.style.background = 'blue'; fetch('clicked')"></div>"""
WEB_TASK = {
    "instruction.md": "Open http://localhost:8000 and click the red square.\n",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY index.html .\n",
    "environment/index.html": PAGE,
    "tests/test.sh": PASS_IF.format("grep -q 'GET /clicked' /app/requests"),
    "task.toml": "[agent]\ntimeout_sec = 600\n",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


def play(model, task_folder, harness, demonstrator):
    limits = {"reply_tokens": 2000, "context_tokens": 100_000, "image_edge": 128}
    boxes = install_black_boxes(load_recipes([harness]), print)
    gateway = scripted_vision_gateway(model, [], **limits)
    runner = EpisodeRunner(gateway, BubblewrapSandboxes(SandboxConfig()), 12, 60, boxes, demonstrator)
    (name,) = boxes
    return asyncio.run(runner.run(Assignment("page", load_task(task_folder), name, 0, 0)))


def assert_one_chain_that_trains(model, episode, image_count):
    assert (episode.reward, episode.ending) == (1, "finished")
    assert parents(episode) == [None, *range(len(episode.calls) - 1)]
    assert sum(len(call.images) for call in episode.calls) == image_count
    trainer = load_trainer(model)
    assert trainer.train_on_demonstrations([episode]).gradient_norm > 0
    assert trainer.policy.image_encoder.images_encoded == len(episode.images)


def click_what_is_red(assignment, conventions):
    """These replies know where to click only from the pixels that the harness has sent."""

    def choose_calls():
        yield "Bash", {"command": "setsid python3 -m http.server 8000 >requests 2>&1 & sleep 2"}
        yield "browser_navigate", {"url": "http://localhost:8000"}
        request = yield "browser_take_screenshot", {"type": "png"}
        (screenshot,) = [image for message in request.messages for image in message.images]
        rows, columns = np.nonzero((np.asarray(screenshot.decode()) == RED).all(-1))
        yield "browser_mouse_click_xy", {"x": int(columns.mean()), "y": int(rows.mean())}
        yield "browser_take_screenshot", {"type": "png"}
        yield None, {}

    calls = choose_calls()

    async def write_reply(request):
        has_replied = any(message.role == "assistant" for message in request.messages)
        name, arguments = calls.send(request if has_replied else None)
        if name is None:
            return Message("assistant", "Done")
        (tool,) = [tool for tool in request.tools if tool.name.endswith(name)]
        return Message("assistant", "", (ToolCall(tool.name, arguments),))

    return write_reply


def test_claude_code_drives_playwrights_browser_by_screenshots(model, tmp_path):
    episode = play(model, make_task(tmp_path, WEB_TASK), f"{PLAYWRIGHT}:compact", click_what_is_red)
    assert_one_chain_that_trains(model, episode, image_count=2)
    before, after = (image.decode().getpixel((430, 250)) for image in episode.images.values())
    assert (before, after) == (RED, (0, 0, 255))


@pytest.mark.parametrize(
    "harness", ["claude-code", "codex", "gemini-cli", "openclaw", "opencode", "qwen-code"]
)
def test_a_harness_passes_a_screens_pictures_on_to_the_model(model, tmp_path, harness):
    files = browser_task() | {
        "solution/actions.jsonl": format_actions([{"tool": "click", "x": 20, "y": 15}]),
        "tests/test.sh": PASS_IF.format("grep -q click /logs/artifacts/actions.jsonl"),
    }
    episode = play(model, make_task(tmp_path, files), f"{harness}:compact", demonstrate_oracle)
    assert_one_chain_that_trains(model, episode, image_count=2)

"""The published model, served by the command on its card and scored as production would see it."""

import shlex
import sys

import pytest

from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.pipeline.publishing.model_card import describe_serving, read_card
from support.models import chat_template_of, tiny_tokenizer
from support.servers import free_ports, process


@pytest.mark.slow
def test_the_card_has_its_scores_and_a_command_that_serves_it(lorimer, finished, monkeypatch):
    model = finished[0] / "model"
    card = read_card(model)
    (port,) = free_ports(1)
    page = (model / "README.md").read_text()
    last = card.scores[-1]
    assert card.serving.command in page and "chat_template.jinja" in page and "Create the file" not in page
    assert f"`{last.harness}` | `lorimer " in page and f"| {last.passed}/{last.episodes} |" in page
    assert (model / "chat_template.jinja").read_text() == tiny_tokenizer().chat_template

    words = [{"MODEL": model, "8000": port}.get(word, word) for word in shlex.split(card.serving.command)]
    exam = ("eval", "--tasks", finished[0], "--harness", card.train[0], "--attempts=40", "--json")
    limits = ("--set=episode.max_turns=1", "--set=episode.reply_tokens=16")
    endpoint = ("--model=any", f"--endpoint=http://127.0.0.1:{port}/v1", "--api-key-env=KEY", *limits)
    with process(
        [sys.executable, "-m", *words], f"http://127.0.0.1:{port}/health", LORIMER_API_KEY="right-key"
    ):
        monkeypatch.setenv("KEY", "wrong-key")
        assert lorimer(*exam, *endpoint).code == 2
        monkeypatch.setenv("KEY", "right-key")
        (served,) = lorimer(*exam, *endpoint).json()["evaluations"]
    (loaded,) = lorimer(*exam, "--model", model).json()["evaluations"]
    assert loaded["passed"] >= 16 and served["passed"] >= loaded["passed"] / 2


@pytest.mark.parametrize(
    ("family", "thinking", "words"),
    [
        (
            "qwen3",
            False,
            """--tool-call-parser hermes --default-chat-template-kwargs '{"enable_thinking": false}'""",
        ),
        ("qwen3", None, "--tool-call-parser hermes --reasoning-parser qwen3 --generation-config"),
        ("glm4moe", None, "--tool-call-parser glm45 --reasoning-parser glm45 --generation-config"),
        ("llama3_1", None, "--tool-call-parser llama3_json --generation-config"),
    ],
)
def test_a_model_with_a_tool_format_of_its_own_is_served_by_vllm(family, thinking, words):
    template = ChatTemplate(tiny_tokenizer(chat_template_of(family)), frozenset([1]))
    assert words in describe_serving(template, EpisodeConfig(thinking=thinking), 2).command

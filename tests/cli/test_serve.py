import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import orjson
import pytest
import torch
from aiohttp import web
from transformers import AutoModelForCausalLM

from lorimer.core.errors import InfrastructureError
from lorimer.inference import remote, remote_replica
from lorimer.inference.engine import Sampling
from support.gateway import OpenEpisode, add_prompts, serving
from support.models import chat_template_of, plain_logprobs

GO = [{"role": "user", "content": "Go."}]


@contextmanager
def lorimer_serve(model, *arguments):
    with serving_model(model, *arguments) as http:
        yield OpenEpisode.at(http)


@contextmanager
def serving_model(model, *arguments):
    command = [sys.executable, "-m", "lorimer", "serve", "--model", model, "--port", "0", *arguments]
    environment = os.environ | {"LORIMER_ADMIN_KEY": "admin", "LORIMER_API_KEY": "plain"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)))[0]
            with httpx2.Client(base_url=url, timeout=60) as http:
                assert http.get("/health").status_code == 200
                yield http
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(60)
            server.kill()
    assert server.returncode == 0


def like_vllm(answers, asked):
    """Gives each of `answers` once: a status, or the token ids sampled."""

    async def models(request):
        return web.json_response({"data": [{"id": "served-name", "max_model_len": 100}]})

    async def completions(request):
        asked.append(await request.json())
        tokens = answers.pop(0)
        if isinstance(tokens, int):
            return web.Response(status=tokens, text="not now")
        logprobs = {"token_logprobs": [-1.5] * len(tokens)}
        choice = {"prompt_token_ids": asked[-1]["prompt"], "token_ids": tokens, "logprobs": logprobs}
        return web.Response(body=orjson.dumps({"choices": [choice]}))

    application = web.Application()
    application.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
    return application


def test_serve_records_the_models_true_logprobs_across_apis(tiny_model):
    with lorimer_serve(
        tiny_model,
        "--set",
        "episode.temperature=0.7",
        "--set",
        "episode.cache_tokens=512",
        "--set",
        "episode.max_calls=2",
    ) as episode:
        first = episode.openai.chat.completions.create(model="m", messages=GO, max_tokens=8, temperature=0)
        history = [*GO, {"role": "assistant", "content": first.choices[0].message.content}, *GO]
        episode.anthropic.messages.create(model="m", messages=history, max_tokens=8)
        assert (
            episode.post("/v1/responses", json={"input": "More."}).json()["error"]["code"]
            == "budget_exceeded"
        )
        calls = add_prompts(episode.finish(1).json()["calls"])
    assert [call["parent"] for call in calls] == [None, 0]
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for call in calls:
        expected = plain_logprobs(model, call["prompt_token_ids"], call["completion_token_ids"], 0.7)
        assert torch.allclose(torch.tensor(call["logprobs"]), expected, atol=1e-4)


@pytest.mark.long
def test_a_model_that_the_release_trained_with_fenced_blocks_is_served_with_them(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(chat_template_of("olmo3_instruct"))
    card = {"format": 1, "checkpoint": "round-1", "seen_harnesses": [], "train": [], "held_out": []}
    (model / "lorimer.json").write_bytes(orjson.dumps(card | {"episode": {}, "sandbox": {}, "space": {}}))
    with serving_model(model, "--plain") as http:
        request = {"messages": GO, "max_tokens": 2}
        answer = http.post("/v1/chat/completions", json=request, headers={"authorization": "Bearer plain"})
    assert answer.status_code == 200


@pytest.mark.long
@pytest.mark.parametrize("checkpoint", ["", "@base"])
def test_a_run_is_served_by_its_newest_checkpoint_or_a_named_one(finished, tiny_model, checkpoint):
    run = finished[0]
    with lorimer_serve(f"{run}{checkpoint}") as episode:
        episode.openai.chat.completions.create(model="m", messages=GO, max_tokens=8)
        (call,) = episode.calls()
    for folder, is_served in ((run / "model", not checkpoint), (tiny_model, bool(checkpoint))):
        model = AutoModelForCausalLM.from_pretrained(folder)
        expected = plain_logprobs(model, call["prompt_token_ids"], call["completion_token_ids"])
        assert torch.allclose(torch.tensor(call["logprobs"]), expected, atol=1e-4) == is_served


@pytest.mark.long
def test_serve_samples_token_ids_from_a_remote_engine_within_its_context(tiny_model):
    asked = []
    with (
        serving(like_vllm([503, [70, 71, 1]], asked)) as url,
        lorimer_serve(tiny_model, "--engine-url", f"{url}/v1/") as episode,
    ):
        assert episode.openai.responses.create(model="m", input="Go.", top_p=0.5).status == "completed"
        assert "> 100 tokens" in episode.post("/v1/responses", json={"input": "x " * 100}).text
        (call,) = episode.calls()
    assert (call["completion_token_ids"], call["logprobs"]) == ([70, 71, 1], [-1.5] * 3)
    expected = {
        "model": "served-name",
        "prompt": call["prompt_token_ids"],
        "top_p": 1.0,
        "return_token_ids": True,
    }
    assert asked[0] == asked[1] == asked[1] | expected
    assert asked[0]["max_tokens"] == 100 - len(call["prompt_token_ids"])


@pytest.mark.parametrize(("answers", "words"), [([400], "400: not now"), ([500] * 3, "500: not now")])
def test_a_remote_engines_failure_is_the_infrastructures(monkeypatch, answers, words):
    monkeypatch.setattr(remote_replica, "_RETRY_DELAYS_SECONDS", (0, 0))

    async def generate(url):
        async with remote.connect_engine(url, None, "m", frozenset([1])) as engine:
            await engine.generate([5], Sampling(4, 1.0, 0))

    with serving(like_vllm(answers, [])) as url, pytest.raises(InfrastructureError, match=words):
        asyncio.run(generate(url))
    assert answers == []


def test_serve_refuses_bad_input_with_the_cause(lorimer, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for arguments, words in [
            (("--port", taken.getsockname()[1]), "already in use"),
            (("--port", 70000), "is not a port"),
            (("--port", 0, "--engine-url", "host:8000"), "like http://host:8000"),
            (
                ("--port", 0, "--engine-url", f"http://127.0.0.1:{silent.getsockname()[1]}"),
                "no engine lists a model",
            ),
            (("--port", 0, "--set", "train.steps=1"), "only settings under episode"),
        ]:
            result = lorimer("serve", "--model", tiny_model, *arguments)
            assert result.code == 2 and words in result.err

"""Engines say which experts they chose, and the gateway records that for the trainer.

`make test-vllm` runs the tests of a model server against the real vLLM.
"""

import asyncio
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from lorimer.core.errors import InfrastructureError
from lorimer.core.records.calls import build_prompts
from lorimer.core.records.episodes import Batch, Episode
from lorimer.core.routing import decode_routing
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.template import ChatTemplate, load_template
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.inference.remote import connect_engine
from lorimer.inference.server import vllm_process
from lorimer.inference.server.vllm_backend import run_vllm_backend
from lorimer.inference.settings import BackendOptions, EngineConfig
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from support.model_servers import model_server, replies
from support.models import scripted_gateway, tiny_tokenizer
from support.routing import made_up_routing, plain_routing
from support.training import load_trainer, save_model

IS_REAL = "LORIMER_TESTS_OFFLINE" in os.environ  # tests/vllm/offline.sh sets it
# vLLM's CPU kernels take few sizes.
SIZES = {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 4, "num_experts_per_tok": 4}
OWN_SIZES = {
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 32, "intermediate_size": 32, "sliding_window": 32},
}


def save_chat_model(folder, kind, **sizes):
    save_model(folder, kind, **sizes)
    tiny_tokenizer().save_pretrained(folder)
    return folder


async def converse(gateway, seed, task="Count.", turns=3, stop=()):
    """Return the calls of an episode of several turns."""
    recording = gateway.open_episode(seed)
    messages = [Message("user", task)]
    for turn in range(turns):
        reply = await recording.complete(Request(list(messages), stop=stop))
        messages += [reply.message, Message("user", f"Go on {turn}.")]
    return recording.calls


def join_routing(calls):
    """Return the tokens that the model has read in an episode of one branch, and their routing."""
    assert [call.parent for call in calls] == [None, *range(len(calls) - 1)]
    tokens = build_prompts(calls)[-1] + calls[-1].completion_token_ids[:-1]
    return tokens, np.concatenate([decode_routing(call.routing) for call in calls])


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_next"], ids=["trees", "chains"])
def test_the_embedded_engine_records_each_token_once(tmp_path, kind):
    policy = Policy(save_chat_model(tmp_path, kind))
    template = ChatTemplate(policy.tokenizer, policy.stop_tokens)
    gateway = Gateway(EmbeddedEngine(policy, 400), template, 1.0, 4, 200, records_routing=True)

    async def run_episodes():
        unrecorded = await converse(replace(gateway, records_routing=False), 0, turns=1)
        assert unrecorded[0].routing == b""
        # The first prompt is now cached.
        return await asyncio.gather(converse(gateway, 1), converse(gateway, 2))

    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    for calls in run_beside_model(run_episodes()):
        tokens, routing = join_routing(calls)
        assert np.sort(routing).tolist() == plain_routing(plain, tokens).tolist()


def gateway_that_routes(reply, route):
    """Its engine says `reply`, and gives the routing `route(tokens, start)`."""
    gateway = scripted_gateway([reply])
    generate = gateway.engine.generate

    async def generate_with_routing(prompt, sampling):
        generation = await generate(prompt, sampling)
        return replace(generation, routing=route([*prompt, *generation.tokens], sampling.routing_start))

    gateway.engine.generate = generate_with_routing
    return replace(gateway, records_routing=True)


def test_a_stop_sequence_cuts_the_routing_too_and_a_long_routing_comes_back_from_disk(monkeypatch):
    monkeypatch.setattr("lorimer.gateway.routing._MAX_BYTES_IN_MEMORY", 300)
    gateway = gateway_that_routes("one. two", lambda tokens, start: made_up_routing(tokens)[start:-1])
    calls = asyncio.run(converse(gateway, 0, stop=(".",)))
    assert len(calls[0].completion_token_ids) == len("one.")
    tokens, routing = join_routing(calls)
    assert routing.tolist() == made_up_routing(tokens).tolist()
    assert "routing" not in calls[0].model_dump_json()


def test_a_routing_of_the_wrong_length_is_refused():
    gateway = gateway_that_routes("one", lambda tokens, start: made_up_routing(tokens)[:-1])
    with pytest.raises(InfrastructureError, match=r"train\.replay_routing=false"):
        asyncio.run(converse(gateway, 0))


_HEALTHY_SERVER = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

print(*sys.argv, file=open(sys.argv[0] + ".starts", "a"))
if "--enable-return-routed-experts" in sys.argv:
    sys.exit({error!r})

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


def list_starts(folder, kind, error, monkeypatch):
    """Start a `vllm` that fails if it is asked for routing. Return whether each of its starts asked."""
    program = folder / "vllm"
    program.write_text(f"#!{sys.executable}" + _HEALTHY_SERVER.format(error=error))
    program.chmod(0o755)
    monkeypatch.setattr(vllm_process.sysconfig, "get_path", lambda name: str(folder))
    model = save_model(folder / "model", kind)

    async def start():
        options = BackendOptions(100, 100, 1.0, None, None, returns_routing=True)
        async with run_vllm_backend(model, EngineConfig(), options):
            pass

    asyncio.run(start())
    return ["routed-experts" in line for line in (folder / "vllm.starts").read_text().splitlines()]


def test_a_vllm_that_refuses_to_return_routing_is_started_without(tmp_path, monkeypatch, capsys):
    error = "ValueError: Routed-experts capture is not supported with router Other."
    assert list_starts(tmp_path, "qwen3_moe", error, monkeypatch) == [True, False]
    assert "starts again without" in capsys.readouterr().err


def test_a_vllm_that_fails_for_another_cause_is_not_started_again(tmp_path, monkeypatch):
    with pytest.raises(InfrastructureError, match="the cause"):
        list_starts(tmp_path, "qwen3_moe", "OSError: the cause", monkeypatch)


def test_vllm_is_not_asked_for_the_routing_of_a_dense_model(tmp_path, monkeypatch):
    assert list_starts(tmp_path, "qwen3", "", monkeypatch) == [False]


@(pytest.mark.long if IS_REAL else pytest.mark.slow)
class TestModelServer:
    """The server samples in bfloat16, whose rounding makes it choose other experts than the trainer."""

    @pytest.fixture(scope="class", params=OWN_SIZES)
    @classmethod
    def folder(cls, request, tmp_path_factory):
        kind = request.param
        return save_chat_model(tmp_path_factory.mktemp("experts"), kind, **SIZES, **OWN_SIZES[kind])

    @pytest.fixture(scope="class")
    @classmethod
    def control(cls, folder):
        kind = "vllm" if IS_REAL else "embedded"
        settings = [f"engine.kind={kind}", "train.precision=bfloat16", "episode.context_tokens=1024"]
        with model_server(folder, *settings, seconds=1200, **os.environ) as (_, control):
            yield control

    def test_replaying_its_routing_lowers_the_mismatch(self, folder, control):
        async def run_group():
            template = load_template(folder)
            async with connect_engine(control.url, control.key, "any", template.stop_tokens) as engine:
                gateway = Gateway(engine, template, 1.0, 64, 1024, records_routing=True)
                # The task fills more than one of vLLM's blocks, so later calls find its routing cached.
                task = " ".join(map(str, range(70)))
                first = await converse(gateway, 0, task)
                return [
                    first,
                    *await asyncio.gather(*(converse(gateway, seed, task) for seed in range(1, 16))),
                ]

        group = [
            Episode(task="t", harness="h", reward=index % 2, ending="", calls=calls, transcript=[])
            for index, calls in enumerate(asyncio.run(run_group()))
        ]
        metrics = {}
        for replays in (False, True):
            trainer = load_trainer(folder, precision="bfloat16", replay_routing=replays, max_mismatch=1)
            metrics[replays] = trainer.train_on_batch(Batch(groups=[group]), 1.0)
            print(
                f"{replays=} mismatch={metrics[replays].mismatch:.4f} gap={metrics[replays].logprob_gap:.3f}"
            )
        print(sum(len(call.logprobs) for episode in group for call in episode.calls), "sampled tokens")
        assert metrics[True].replayed_rate == 1
        assert metrics[True].mismatch < 0.8 * metrics[False].mismatch

    def test_a_routing_cannot_start_beyond_the_prompt(self, control):
        with pytest.raises(InfrastructureError, match=r"answered 400.*routed_experts_prompt_start"):
            replies(control, [3, 4], [Sampling(1, 1.0, 0, routing_start=3)])

    def test_a_reply_that_is_cut_and_resumed_has_the_routing_of_each_token(self, folder, control):
        prompt = list(range(2, 302))

        def interrupt_midway():
            replies(control, prompt, [Sampling(12, 1.0, 0)])  # by its end, the other replies are under way
            control.load(WeightsRef(model=str(folder), version=4, keeps_model=True))

        control.load(WeightsRef(model=str(folder), version=3, keeps_model=True))
        samplings = [Sampling(200, 1.0, seed, routing_start=100) for seed in range(3)]
        said = replies(control, prompt, samplings, interrupt_midway)
        assert any({3, 4} == set(reply.versions) for reply in said)

        plain = AutoModelForCausalLM.from_pretrained(folder)
        for reply in said:
            expected = plain_routing(plain, prompt + reply.tokens[:-1])[100:]
            assert reply.routing.shape == expected.shape
            # Rounding changes few choices in the first layer, where a row out of place would change most.
            assert (np.sort(reply.routing) == expected)[:, 0].all(-1).mean() > 0.9

"""`lorimer engine`, over the embedded engine and in front of a stand-in for vLLM."""

import asyncio
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorimer.engine.control import CannotReload, Control
from lorimer.engine.settings import EpisodeConfig
from lorimer.engine.weights import Weights
from lorimer.errors import InfrastructureError, InputError
from lorimer.gateway.engine import Sampling
from lorimer.rollout.samplers import Endpoint, Served, TokenizerOnly
from lorimer.training.brief import Brief
from lorimer.training.worker import Worker
from support.model_servers import before_a_stand_in, model_server, replies
from support.models import plain_logprobs, save_tiny_model
from support.servers import eventually

PROMPT = list(range(2, 40))

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def embedded(tiny_model):
    with model_server(tiny_model) as (_, control):
        yield control


@pytest.fixture(scope="module")
def vllm(tiny_model, tmp_path_factory):
    with before_a_stand_in(tiny_model, tmp_path_factory.mktemp("vllm"), "train.lora_rank=12") as started:
        yield started


def worker_for(folder, model, **settings):
    return Worker(
        Brief(store=str(folder), model=str(model), settings=settings, temperature=1, context_tokens=99)
    )


def assert_sampled_by(folder, said, places=slice(None)):
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(folder), PROMPT, said.tokens)
    assert said.logprobs[places] == pytest.approx(expected[places].tolist(), abs=2e-4)


def test_replies_in_flight_go_on_with_new_weights_and_each_token_names_its_own(
    embedded, tiny_model, tmp_path
):
    """The later tokens' logprobs would be wrong if any of the old weights' prefix were still cached."""
    new = save_tiny_model(tmp_path / "new", seed=1)
    worker = worker_for(tmp_path, new)
    embedded.load(Weights(model=str(tiny_model), version=3))

    def update():
        replies(embedded, PROMPT, [Sampling(5, 1.0, 0)])  # so that the others have begun
        worker.send_model(embedded.url, embedded.key, 4, is_vllm=False)

    said = replies(embedded, PROMPT, [Sampling(900, 1.0, seed) for seed in range(12)], update)
    both = [one for one in said if set(one.versions) == {3, 4}]
    assert both
    for one in both:
        old = one.versions.count(3)
        assert one.versions == [3] * old + [4] * (len(one.tokens) - old) and len(one.tokens) <= 900
        assert_sampled_by(tiny_model, one, slice(old))
        assert_sampled_by(new, one, slice(old, None))


def test_an_adapter_is_put_on_replaced_and_taken_off(embedded, tiny_model, tmp_path):
    worker = worker_for(tmp_path, tiny_model, lora_rank=4)
    embedded.load(Weights(model=str(tiny_model)))
    for version in (1, 2):
        for parameter in worker.policy.model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        worker.save_adapter("adapter"), worker.save_model("merged")
        embedded.load(
            Weights(
                model=str(tiny_model), adapter=str(tmp_path / "adapter"), version=version, keeps_model=True
            )
        )
        assert_sampled_by(tmp_path / "merged", *replies(embedded, PROMPT, [Sampling(8, 1.0, 0)]))
    embedded.load(Weights(model=str(tiny_model), keeps_model=True))
    assert_sampled_by(tiny_model, *replies(embedded, PROMPT, [Sampling(8, 1.0, 0)]))


def test_an_episode_stays_on_one_replica(embedded, vllm, tiny_model):
    embedded.load(Weights(model=str(tiny_model)))
    both = Control(f"{embedded.url},{vllm[1].url}/v1", embedded.key)
    said = replies(
        both, PROMPT, [Sampling(3, 1.0, seed, episode) for episode in (10, 11) for seed in range(4)]
    )
    assert [one.logprobs == [-1] * 3 for one in said] == [False] * 4 + [True] * 4


def test_wrong_keys_names_and_weights_are_refused_and_it_serves_on(embedded, tiny_model, tmp_path):
    embedded.load(Weights(model=str(tiny_model)))
    with pytest.raises(InputError, match="the key is wrong"):
        Control(embedded.url, "wrong").load(Weights(model=str(tiny_model)))
    with pytest.raises(InfrastructureError, match="not a plain file name"):
        embedded.call(embedded.url, "PUT", "/weights/..%2Fout", b"")
    with pytest.raises(InfrastructureError, match="there is no folder"):
        embedded.load(Weights(model=str(tmp_path / "absent")))
    with pytest.raises(CannotReload):
        embedded.post_to_each("/collective_rpc")
    assert_sampled_by(tiny_model, *replies(embedded, PROMPT, [Sampling(8, 1.0, 0)]))


def test_an_engine_with_another_tokenizer_is_caught_before_any_episode(embedded, real_model):
    async def start():
        async with Served(Endpoint(embedded.url, embedded.key, "m"), TokenizerOnly(real_model)).engine(
            EpisodeConfig(context_tokens=512)
        ):
            pass

    with pytest.raises(InputError, match="has another tokenizer"):
        asyncio.run(start())


def test_vllm_is_started_on_loopback_for_exact_logprobs(vllm):
    (words, variables), *_ = vllm[2]()
    options = dict(zip(words[2::2], words[3::2], strict=False))
    assert (options["--tensor-parallel-size"], options["--max-model-len"]) == ("2", "2048")
    assert (options["--host"], options["--logprobs-mode"]) == ("127.0.0.1", "processed_logprobs")
    assert options["--max-lora-rank"] == "16" and "--enable-lora" in words
    assert variables["VLLM_SERVER_DEV_MODE"] == variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


def test_vllm_gets_each_adapter_under_a_new_name_and_salt_between_two_halves_of_a_reply(
    vllm, tiny_model, tmp_path
):
    _, control, calls = vllm
    control.load(Weights(model=str(tiny_model), adapter=str(tmp_path), version=1, keeps_model=True))
    before = len(calls())

    def update():
        eventually(lambda: calls()[before:])
        control.load(Weights(model=str(tiny_model), adapter=str(tmp_path), version=2, keeps_model=True))

    (said,) = replies(control, [3, 4], [Sampling(6, 1.0, 0)], update)
    (_, first), *_, (_, unloaded), (_, loaded), (_, second) = calls()[before:]
    assert said.versions == [1, 1, 2, 2, 2, 2] and (second["prompt"], second["max_tokens"]) == (
        [3, 4, 5, 5],
        4,
    )
    assert unloaded["lora_name"] == first["model"] != second["model"] == loaded["lora_name"]
    assert first["cache_salt"] != second["cache_salt"] and first["seed"] != second["seed"]


def test_vllm_is_paused_while_it_takes_full_weights_and_the_server_ends_with_it(
    vllm, tiny_model, monkeypatch
):
    monkeypatch.setattr("lorimer.engine.remote._RETRY_SECONDS", (0.1, 0.1))
    server, control, calls = vllm
    control.load(Weights(model=str(tiny_model)))
    control.post_to_each("/transfer/start")

    def finish():
        time.sleep(0.2)  # a request that got through would be logged meanwhile
        control.post_to_each("/transfer/finish", {"weight_version": "7"})

    assert replies(control, [3], [Sampling(1, 1.0, 0)], finish)[0].versions == [7]
    assert [path.partition("?")[0] for path, _ in calls()[-8:]] == [
        *("/pause", "/collective_rpc", "/resume"),
        *("/pause", "/start_weight_update", "/finish_weight_update", "/resume", "/v1/completions"),
    ]
    with pytest.raises(InfrastructureError):
        replies(control, [3], [Sampling(1, 1.0, 13)])
    assert eventually(server.poll) == 1


def test_without_vllm_the_remedy_is_named(lorimer, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = lorimer("engine", "--model", tiny_model, "--port", 0, "--set", "engine.gpus=1")
    assert result.code == 2 and "engine.kind=embedded" in result.err

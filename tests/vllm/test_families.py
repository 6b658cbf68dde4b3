"""Tiny random models of today's families, on the real vLLM in bfloat16. `make test-vllm` runs these."""

import json
import os
import shlex

import numpy as np
import pytest
import torch
import urllib3

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch, Episode
from lorimer.core.routing import encode_routing
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.inference.engine import Sampling
from lorimer.inference.weight_check.client import accept_weights, announce_check, score_on_replicas
from lorimer.inference.weight_check.judge import Judge, Reading, measure_distance
from lorimer.inference.weight_check.text import encode_passages
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.publishing.model_card import describe_serving
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from lorimer.training.distributed.weight_sender import WeightSender
from support import misnamed_adapters
from support.model_servers import KEY, model_server, replies
from support.models import chat_template_of, tiny_tokenizer
from support.multimodal import save_multimodal
from support.runs import write_inputs
from support.servers import free_ports, process
from support.training import load_trainer, made_up_batch, save_model, save_outputs

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("LORIMER_TESTS_OFFLINE" not in os.environ, reason="it needs tests/vllm/offline.sh"),
]

START_SECONDS = 1200
CONTEXT_TOKENS = 1024
PROMPT = list(range(2, 202))
# The largest mean gap between the logprobs of the same weights, and the least between those of others.
SAME = 0.04
OTHER = 0.15

# vLLM's CPU kernels need sizes that are multiples of 32.
SIZES = {"head_dim": 32, "hidden_size": 64, "intermediate_size": 128}
OWN_SIZES = {
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32},
}
TEMPLATES = {"qwen3": "qwen3", "qwen3_moe": "qwen3", "qwen3_5": "qwen3_5_think", "gpt_oss": "gptoss"}
WITH_EXPERTS = ("qwen3_moe", "gpt_oss")
HARMONY_TOKENS = ("start", "end", "message", "channel", "constrain", "call", "return")
# Caching the state of Qwen3.5's linear layers needs chunked prefill, which crashes the CPU build.
NO_PREFIX_CACHE = "--no-enable-prefix-caching"


def save_family(folder, family):
    tokenizer = tiny_tokenizer(chat_template_of(TEMPLATES[family]))
    if family == "gpt_oss":
        tokenizer.add_tokens([f"<|{name}|>" for name in HARMONY_TOKENS], special_tokens=True)
    if family == "qwen3_5":
        save_multimodal(folder, family)
    else:
        save_model(folder, family, vocab_size=len(tokenizer), **SIZES, **OWN_SIZES[family])
    tokenizer.save_pretrained(folder)
    return folder


def load_bfloat16_trainer(model, **settings):
    return load_trainer(model, precision="bfloat16", max_mismatch=99, importance="none", **settings)


def move_at_random(trainer):
    torch.manual_seed(1)
    for name, parameter in trainer.policy.model.named_parameters():
        if parameter.requires_grad:
            # Only a large change of gpt-oss's attention sinks shows in the logprobs.
            parameter.data += (2.0 if name.endswith(".sinks") else 0.04) * torch.randn_like(parameter)
    return trainer


def make_episode(reply):
    """As in a run, the trainer will replay the routing of any experts."""
    call = ModelCall(
        parent=None,
        added_token_ids=PROMPT,
        completion_token_ids=reply.tokens,
        logprobs=reply.logprobs,
        routing=b"" if reply.routing is None else encode_routing(reply.routing),
    )
    return Episode(task="t", harness="h", reward=0, ending="", calls=[call], transcript=[])


def list_server_settings(family):
    arguments = [NO_PREFIX_CACHE] if family == "qwen3_5" else []
    if family in WITH_EXPERTS:
        # Our adapters leave the experts alone, but vLLM would still give them LoRA kernels that need a GPU.
        arguments += ["--lora-target-modules", "q_proj", "k_proj", "v_proj", "o_proj"]
    return [
        "engine.kind=vllm",
        f"engine.arguments={json.dumps(arguments)}",
        "train.precision=bfloat16",
        "train.lora_rank=8",
        f"episode.context_tokens={CONTEXT_TOKENS}",
    ]


class Served:
    """A server that started on `export`, a model that was trained from `base`."""

    def __init__(self, family, base, export, control):
        self.family = family
        self.base = base
        self.export = export
        self.control = control
        self.passages = encode_passages(tiny_tokenizer(), CONTEXT_TOKENS)
        control.load(WeightsRef(model=str(export), version=0, keeps_model=True))
        self.logprobs_at_start = self.score(0)

    def score(self, version):
        return score_on_replicas(self.control, version, self.passages)[self.control.url]

    def load_base(self):
        self.control.load(WeightsRef(model=str(self.base), version=0, keeps_model=True))

    def send(self, trainer, version, folder):
        """Send an update as a run does, and return its logprobs for the weight check's text."""
        announce_check(self.control, version)
        if trainer.settings.lora_rank:
            save_outputs(trainer, folder)
            adapter = str(folder / "adapter")
            self.control.load(
                WeightsRef(model=str(self.base), adapter=adapter, version=version, keeps_model=True)
            )
        else:
            assert WeightSender(trainer, to_vllm=True).send(self.control, version) is None
        logprobs = self.score(version)
        accept_weights(self.control)
        return logprobs


@pytest.fixture(scope="module", params=list(TEMPLATES))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("base"), family)


@pytest.fixture(scope="module")
def export(base, tmp_path_factory):
    store = tmp_path_factory.mktemp("export")
    save_outputs(move_at_random(load_bfloat16_trainer(base)), store)
    return store / "model"


class TestUpdates:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, family, base, export):
        settings = list_server_settings(family)
        with model_server(export, *settings, seconds=START_SECONDS, **os.environ) as (_, control):
            yield Served(family, base, export, control)

    @pytest.mark.parametrize("lora_rank", [0, 8], ids=["full", "adapter"])
    def test_replies_have_the_trainers_logprobs(self, served, lora_rank, tmp_path):
        served.load_base()
        trainer = move_at_random(load_bfloat16_trainer(served.base, lora_rank=lora_rank, skip_flat=False))
        served.send(trainer, 1, tmp_path)
        samplings = [Sampling(32, 1.0, seed, routing_start=0) for seed in range(4)]
        batch = Batch(groups=[[make_episode(reply) for reply in replies(served.control, PROMPT, samplings)]])

        gap = trainer.train_on_batch(batch, 1.0).mismatch
        gap_to_old = load_bfloat16_trainer(served.base, skip_flat=False).train_on_batch(batch, 1.0).mismatch
        print(f"{served.family}, rank {lora_rank}: {gap:.4f} from the trainer, {gap_to_old:.3f} from the old")
        assert gap < SAME and gap_to_old > OTHER

    def test_a_mixture_of_experts_returns_its_routing(self, served):
        (reply,) = replies(served.control, PROMPT, [Sampling(8, 1.0, 0, routing_start=0)])
        if served.family in WITH_EXPERTS:
            assert reply.routing.shape == (len(PROMPT) + len(reply.tokens) - 1, 2, 2)
            assert reply.routing.any()
        else:
            assert reply.routing is None

    def test_a_reloaded_model_is_exactly_the_one_that_vllm_loads_at_its_start(self, served):
        served.load_base()
        assert measure_distance(served.score(0), served.logprobs_at_start) > OTHER
        served.control.load(WeightsRef(model=str(served.export), version=1))
        assert np.array_equal(served.score(1), served.logprobs_at_start)

    @pytest.mark.parametrize("lora_rank", [0, 8], ids=["full", "adapter"])
    def test_the_check_confirms_small_steps_and_catches_one_that_is_not_sent(
        self, served, lora_rank, tmp_path
    ):
        served.load_base()
        trainer = load_bfloat16_trainer(served.base, lora_rank=lora_rank, learning_rate=1e-5)
        judge = Judge("bfloat16", max_gap=1.0)

        def examine(logprobs, updates):
            reading = Reading(trainer.score_sequences(served.passages).numpy(), {"one": logprobs}, updates)
            return judge.examine(reading, is_repeatable=True)

        assert np.array_equal(served.score(0), served.score(0))
        examine(served.score(0), 0)
        for step in range(1, 6):
            trainer.train_on_batch(made_up_batch(seed=step), 1.0)
            verdict = examine(served.send(trainer, step, tmp_path / str(step)), step)
            print(f"{served.family}, rank {lora_rank}, step {step}: {verdict}")
            assert not verdict.faults and verdict.is_decisive

        trainer.train_on_batch(made_up_batch(seed=6), 1.0)
        assert "exactly those of older weights" in examine(served.score(5), 6).faults["one"]


def test_the_published_model_starts_by_its_cards_command(family, export):
    (port,) = free_ports(1)
    card = describe_serving(load_template(export), EpisodeConfig(temperature=1.0), gpus=0)
    command = [str(export) if word == "MODEL" else word for word in shlex.split(card.command)]
    assert command[0] == "vllm"
    command += ["--host=127.0.0.1", f"--port={port}", f"--max-model-len={CONTEXT_TOKENS}"]
    if family == "qwen3_5":
        # The tiny model has no image processor, and torchvision does not run beside the CPU build of torch.
        command += [NO_PREFIX_CACHE, "--language-model-only"]

    url = f"http://127.0.0.1:{port}"
    request = {"prompt": PROMPT, "max_tokens": 128, "ignore_eos": True, "seed": 0}
    request |= {"logprobs": 0, "return_token_ids": True}
    with process(command, f"{url}/health", seconds=START_SECONDS, **os.environ):
        answer = urllib3.request("POST", f"{url}/v1/completions", json=request, timeout=300).json()

    (choice,) = answer["choices"]
    tokens = choice["token_ids"]
    expected = load_bfloat16_trainer(export).score_sequences([PROMPT + tokens])[-len(tokens) :]
    gap = measure_distance(expected.numpy(), np.array(choice["logprobs"]["token_logprobs"]))
    print(f"{family}, by `{card.command}`: {gap:.4f} from the trainer")
    assert gap < SAME


def test_an_adapter_that_vllm_ignores_stops_a_whole_run_at_staleness_1(lorimer, tmp_path, monkeypatch):
    config = write_inputs(tmp_path / "inputs", save_multimodal(tmp_path / "base", "qwen3_5"))

    def run(name, *more):
        settings = ("rounds=1", "curriculum.select=0", "curriculum.probes=0", "evaluation.episodes=1", *more)
        return lorimer("run", config, "--out", tmp_path / name, *(f"--set={one}" for one in settings))

    assert run("first", "train.steps=1").code == 0
    model = tmp_path / "first/prepare/warm-start/model"
    fault = tmp_path / "fault"
    server_settings = list_server_settings("qwen3_5")
    variables = os.environ | {"FAULT": str(fault)}
    monkeypatch.setenv("LORIMER_ENGINE_KEY", KEY)
    with model_server(
        model, *server_settings, program=misnamed_adapters, seconds=START_SECONDS, **variables
    ) as (_, control):
        settings = [*server_settings, f"model={model}", f"engine.url={control.url}"]
        settings += ["warm_start.demonstrations=0", "train.steps=5", "train.max_staleness=1"]
        settings += ["train.learning_rate=1e-5"]
        fault.touch()
        faulty = run("faulty", *settings)
        fault.unlink()
        sound = run("sound", *settings)

    print(faulty.err, sound.err)
    assert faulty.code == 1 and "will try again" not in faulty.err
    assert "did not take the update of round 1, step 1" in faulty.err
    assert sound.code == 0
    stored = Run(FolderStore(str(tmp_path / "sound")))
    assert any(step.update_confirmed for step in stored.load_step_metrics(stored.graph.unit("train", 1)))

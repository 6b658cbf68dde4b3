"""What Lorimer needs of a model server.

CI holds the embedded engine and the stand-in for vLLM to this contract, and `make test-vllm` the real vLLM.
"""

import json
import os
import shlex
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
import urllib3
from transformers import AutoModelForCausalLM, GenerationConfig

from lorimer.core.errors import InfrastructureError
from lorimer.gateway.conversation import Message, Tool, ToolCall, make_text_schema
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.inference.engine import Sampling
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.publishing.model_card import describe_serving
from lorimer.training.distributed.weight_sender import WeightSender
from support.model_servers import model_server, replies, stand_in_variables
from support.models import chat_template_of, plain_logprobs, tiny_tokenizer
from support.multimodal import edit_json, edit_tensors, save_multimodal
from support.servers import eventually, free_ports, process
from support.training import load_trainer, save_model, save_outputs

pytestmark = pytest.mark.long

IS_REAL = "LORIMER_TESTS_OFFLINE" in os.environ  # tests/vllm/offline.sh sets it
VLLM = "vllm" if IS_REAL else "stand-in"
ENGINES = [VLLM] if IS_REAL else ["embedded", VLLM]
# The real one takes minutes to start on a busy machine.
START_SECONDS = 1200
CONTEXT_TOKENS = 1024
# vLLM caches prefixes in blocks of 128 tokens, so a shorter prompt could not meet a stale one.
PROMPT = list(range(2, 302))
STOP_TOKEN = 1
# The largest mean gap between the logprobs of the same weights, by precision, and the least between others.
SAME = {"float32": 2e-4, "bfloat16": 0.03}
OTHER = 0.1


class Served:
    """A running `lorimer engine`, and checks of which weights its replies come from."""

    def __init__(self, engine, server, control, precision):
        self.engine = engine
        self.server = server
        self.control = control
        self.precision = precision

    def reply(self, tokens=24, temperature=1.0, seed=0):
        return replies(self.control, PROMPT, [Sampling(tokens, temperature, seed)])[0]

    def assert_sampled(self, reply, by, not_by, places=slice(None)):
        assert gap(by, reply, places) < SAME[self.precision]
        assert gap(not_by, reply, places) > OTHER

    def assert_cut_and_continued(self, update, old, new):
        """`update` replaces version 3, the model `old`, by version 4, the model `new`."""

        def update_midway():
            self.reply(tokens=12)  # by its end, the other replies are under way
            update()

        samplings = [Sampling(300, 1.0, seed) for seed in range(3)]
        said = replies(self.control, PROMPT, samplings, update_midway)
        cut = [reply for reply in said if min(reply.versions.count(3), reply.versions.count(4)) >= 8]
        assert cut
        for reply in cut:
            before = reply.versions.count(3)
            assert reply.versions == [3] * before + [4] * (len(reply.tokens) - before)
            assert len(reply.tokens) == 300 or reply.tokens[-1] == STOP_TOKEN
            self.assert_sampled(reply, by=old, not_by=new, places=slice(before))
            self.assert_sampled(reply, by=new, not_by=old, places=slice(before, None))


def gap(folder, reply, places=slice(None), temperature=1.0):
    """The mean distance of a reply's logprobs from those that transformers computes with that model."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = plain_logprobs(model, PROMPT, reply.tokens, temperature)
    return (expected - torch.tensor(reply.logprobs))[places].abs().mean().item()


def trained(model, store, seed, **settings):
    """Moves a trainer's weights at random, and has it save them as `model` and any adapter as `adapter`."""
    trainer = load_trainer(model, **settings)
    torch.manual_seed(seed)
    for parameter in trainer.policy.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.04 * torch.randn_like(parameter)
    save_outputs(trainer, store)
    return trainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Like a real Qwen3, it has tied weights, and a generation config that narrows what is sampled."""
    folder = tmp_path_factory.mktemp("base")
    save_model(folder, "qwen3", head_dim=32, hidden_size=64, intermediate_size=128)
    tiny_tokenizer(chat_template_of("qwen3")).save_pretrained(folder)
    GenerationConfig(do_sample=True, temperature=0.6, top_k=2, eos_token_id=STOP_TOKEN).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """The environment in which `vllm` is the one under test."""
    return dict(os.environ) if IS_REAL else stand_in_variables(tmp_path_factory.mktemp("vllm"))


@contextmanager
def serving(engine, model, variables, precision, *settings):
    kind = "embedded" if engine == "embedded" else "vllm"
    settings += (f"engine.kind={kind}", f"train.precision={precision}")
    settings += (f"episode.context_tokens={CONTEXT_TOKENS}",)
    with model_server(model, *settings, seconds=START_SECONDS, **variables) as (server, control):
        yield Served(engine, server, control, precision)


@pytest.fixture(scope="module")
def embedded(base, variables):
    with serving("embedded", base, variables, "float32") as started:
        yield started


class TestFullWeights:
    @pytest.fixture(scope="class", params=ENGINES)
    @classmethod
    def served(cls, request, base, variables):
        if request.param == "embedded":
            yield request.getfixturevalue("embedded")
            return
        with serving(VLLM, base, variables, "float32") as started:
            yield started

    def test_the_whole_distribution_is_sampled_and_logprobs_are_after_temperature(self, served, base):
        served.control.load(WeightsRef(model=str(base), keeps_model=True))
        for temperature, another in ((1.0, 0.6), (0.5, 1.0)):
            reply = served.reply(temperature=temperature)
            assert gap(base, reply, temperature=temperature) < SAME["float32"]
            assert gap(base, reply, temperature=another) > OTHER

    def test_a_seed_decides_a_reply(self, served):
        assert served.reply(seed=2**63 - 1).tokens == served.reply(seed=2**63 - 1).tokens
        assert served.reply(seed=1).tokens != served.reply(seed=2).tokens

    def test_a_reply_ends_with_its_first_stop_token_or_at_its_limit(self, served):
        said = replies(served.control, [3, 4], [Sampling(60, 2.0, seed) for seed in range(32)])
        stopped = [reply for reply in said if STOP_TOKEN in reply.tokens]
        assert 0 < len(stopped) < len(said)
        for reply in said:
            length = reply.tokens.index(STOP_TOKEN) + 1 if reply in stopped else 60
            assert len(reply.tokens) == len(reply.logprobs) == length

    def test_bad_prompts_are_refused_and_it_serves_on(self, served):
        for prompt in ([9999], [3] * (CONTEXT_TOKENS + 1)):
            with pytest.raises(InfrastructureError, match="answered 400"):
                replies(served.control, prompt, [Sampling(8, 1.0, 0)])
        assert served.reply().tokens

    def test_weights_that_the_trainer_sends_replace_the_old_and_all_that_is_cached(
        self, served, base, tmp_path
    ):
        control = served.control
        trainer = trained(base, tmp_path, seed=1)
        control.load(WeightsRef(model=str(base), keeps_model=True))
        served.assert_sampled(served.reply(), by=base, not_by=tmp_path / "model")
        assert WeightSender(trainer, to_vllm=served.engine != "embedded").send(control, 7) is None
        reply = served.reply()
        served.assert_sampled(reply, by=tmp_path / "model", not_by=base)
        assert set(reply.versions) == {7}

    def test_replies_that_new_weights_cut_go_on_with_them(self, served, base, tmp_path):
        trained(base, tmp_path, seed=2)
        new = tmp_path / "model"
        served.control.load(WeightsRef(model=str(base), version=3))
        served.assert_cut_and_continued(
            lambda: served.control.load(WeightsRef(model=str(new), version=4)), base, new
        )

    def test_nothing_is_sampled_after_weights_fail_to_load_until_others_do(
        self, served, base, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("lorimer.inference.remote_replica._RETRY_DELAYS_SECONDS", ())
        trained(base, tmp_path, seed=3)
        broken = save_model(tmp_path / "broken", "qwen3")
        (broken / "model.safetensors").write_bytes(b"not tensors")
        with pytest.raises(InfrastructureError):
            served.control.load(WeightsRef(model=str(broken)))
        with pytest.raises(InfrastructureError, match="its weights did not load"):
            served.reply()
        served.control.load(WeightsRef(model=str(tmp_path / "model")))
        served.assert_sampled(served.reply(), by=tmp_path / "model", not_by=base)

    def test_weights_that_lack_a_tensor_are_refused(self, served, base, tmp_path):
        """vLLM itself would keep the old tensor, and answer 200."""
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
        edit_tensors(
            tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "1.mlp.up" not in name}
        )
        with pytest.raises(InfrastructureError, match=r"missing: model\.layers\.1\.mlp\.up_proj\.weight"):
            served.control.load(WeightsRef(model=str(tmp_path)))

    def test_a_stray_file_of_weights_is_never_sampled(self, served, base, tmp_path):
        """vLLM itself would load each file in the folder, one over the other."""
        trained(base, tmp_path, seed=4)
        shutil.copy(base / "model.safetensors", tmp_path / "model/old.safetensors")
        weights = WeightsRef(model=str(tmp_path / "model"))
        if served.engine == "embedded":
            served.control.load(weights)
            served.assert_sampled(served.reply(), by=tmp_path / "model", not_by=base)
        else:
            with pytest.raises(InfrastructureError, match=r"vLLM would load .*old\.safetensors"):
                served.control.load(weights)

    def test_a_server_that_is_told_to_stop_leaves_no_process(self, served):
        """This comes last, since it stops the server that the others share."""
        if served.engine == "embedded":
            pytest.skip("the embedded engine starts no process")
        children = psutil.Process(served.server.pid).children(recursive=True)
        assert children
        served.server.terminate()
        served.server.wait(120)
        eventually(lambda: all(map(has_ended, children)))


def has_ended(child):
    return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


class TestAdapters:
    @pytest.fixture(scope="class", params=ENGINES)
    @classmethod
    def served(cls, request, base, variables):
        if request.param == "embedded":
            yield request.getfixturevalue("embedded")
            return
        # vLLM serves no adapter in float32.
        with serving(VLLM, base, variables, "bfloat16", "train.lora_rank=12") as started:
            yield started

    @pytest.fixture(scope="class")
    @classmethod
    def stores(cls, base, tmp_path_factory):
        """Each has an `adapter`, and the `model` that it is merged into."""
        folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
        for seed, folder in enumerate(folders):
            trained(base, folder, seed, lora_rank=12)
        return folders

    @staticmethod
    def put_on(served, model, store, version=None):
        adapter = str(store / "adapter")
        served.control.load(WeightsRef(model=str(model), adapter=adapter, version=version, keeps_model=True))

    def test_an_adapter_is_put_on_replaced_and_taken_off(self, served, base, stores):
        first, second = stores
        self.put_on(served, base, first)
        served.assert_sampled(served.reply(), by=first / "model", not_by=base)
        self.put_on(served, base, second)
        served.assert_sampled(served.reply(), by=second / "model", not_by=first / "model")
        served.control.load(WeightsRef(model=str(base), keeps_model=True))
        served.assert_sampled(served.reply(), by=base, not_by=second / "model")

    def test_a_merged_model_is_scored_between_two_adapters(self, served, base, stores):
        """A run does this at the end of each round."""
        first, second = stores
        self.put_on(served, base, first)
        served.control.load(WeightsRef(model=str(first / "model"), keeps_model=True))
        served.assert_sampled(served.reply(), by=first / "model", not_by=base)
        self.put_on(served, base, second)
        served.assert_sampled(served.reply(), by=second / "model", not_by=first / "model")

    def test_replies_that_a_new_adapter_cuts_go_on_with_it(self, served, base, stores):
        first, second = stores
        self.put_on(served, base, first, version=3)
        served.assert_cut_and_continued(
            lambda: self.put_on(served, base, second, version=4), first / "model", second / "model"
        )

    def test_a_folder_that_holds_no_adapter_is_refused(self, served, base, stores):
        with pytest.raises(InfrastructureError, match="adapter"):
            served.control.load(WeightsRef(model=str(base), adapter=str(base), keeps_model=True))
        self.put_on(served, base, stores[0])
        served.assert_sampled(served.reply(), by=stores[0] / "model", not_by=base)


class TestMultimodal:
    """vLLM builds Qwen3.5 whole. Lorimer trains its language model alone, where layers have other names."""

    @pytest.fixture(scope="class")
    @classmethod
    def base(cls, tmp_path_factory):
        return save_multimodal(tmp_path_factory.mktemp("base"), "qwen3_5")

    @pytest.fixture(scope="class")
    @classmethod
    def export(cls, base, tmp_path_factory):
        store = tmp_path_factory.mktemp("export")
        trained(base, store, seed=0)
        return store / "model"

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, export, variables):
        """It starts on an export, in an environment that holds the key of some other vLLM."""
        variables = variables | {"VLLM_API_KEY": "another"}
        settings = ["train.lora_rank=8"]
        if IS_REAL:  # caching a linear layer's state needs chunked prefill, which crashes the CPU build
            settings.append('engine.arguments=["--no-enable-prefix-caching"]')
        with serving(VLLM, export, variables, "bfloat16", *settings) as started:
            yield started

    def test_the_export_that_it_started_on_is_sampled(self, served, base, export):
        served.control.load(WeightsRef(model=str(export), keeps_model=True))
        served.assert_sampled(served.reply(), by=export, not_by=base)

    def test_weights_that_the_trainer_sends_are_sampled(self, served, base, tmp_path):
        sender = WeightSender(trained(base, tmp_path, seed=1), to_vllm=True)
        assert sender.send(served.control, version=1) is None
        served.assert_sampled(served.reply(), by=tmp_path / "model", not_by=base)

    @pytest.mark.parametrize("is_of_first_release", [False, True])
    def test_an_adapter_is_sampled(self, served, base, tmp_path, is_of_first_release):
        trained(base, tmp_path, seed=2, lora_rank=8)
        adapter = tmp_path / "adapter"
        if is_of_first_release:
            (adapter / "checksums.json").unlink()
            edit_tensors(
                adapter,
                lambda tensors: {name: tensors[name] for name in tensors if "language_model" not in name},
                "adapter_model.safetensors",
            )
        served.control.load(WeightsRef(model=str(base), adapter=str(adapter), keeps_model=True))
        served.assert_sampled(served.reply(), by=tmp_path / "model", not_by=base)

    def test_vllm_itself_takes_the_adapter_as_it_is_stored(self, served, base, tmp_path):
        """This goes past Lorimer's server, as a user who deploys the adapter does."""
        trained(base, tmp_path, seed=3, lora_rank=8)
        served.control.load(WeightsRef(model=str(base), keeps_model=True))
        command = psutil.Process(served.server.pid).children()[0].cmdline()
        url = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
        adapter = {"lora_name": "stored", "lora_path": str(tmp_path / "adapter")}
        assert urllib3.request("POST", f"{url}/v1/load_lora_adapter", json=adapter, timeout=60).status == 200
        request = {"model": "stored", "prompt": PROMPT, "max_tokens": 24, "temperature": 1.0, "seed": 0}
        request |= {"logprobs": 0, "return_token_ids": True}
        (choice,) = urllib3.request("POST", f"{url}/v1/completions", json=request, timeout=60).json()[
            "choices"
        ]
        urllib3.request("POST", f"{url}/v1/unload_lora_adapter", json={"lora_name": "stored"}, timeout=60)
        reply = SimpleNamespace(tokens=choice["token_ids"], logprobs=choice["logprobs"]["token_logprobs"])
        served.assert_sampled(reply, by=tmp_path / "model", not_by=base)

    def test_a_whole_model_with_fewer_layers_is_refused(self, served, base, tmp_path):
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
        edit_tensors(
            tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "layers.1." not in name}
        )
        text_config = json.loads((base / "config.json").read_text())["text_config"]
        shorter = text_config | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
        edit_json(tmp_path / "config.json", text_config=shorter)
        with pytest.raises(InfrastructureError, match=r"missing: model\.layers\.1\."):
            served.control.load(WeightsRef(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("arguments", "cause", "is_about_memory"),
    [
        (["--no-such-option"], "unrecognized arguments: --no-such-option", False),
        (["--num-gpu-blocks-override", "1"], "No available memory for the cache blocks", True),
    ],
    ids=["option", "memory"],
)
def test_the_last_line_says_why_vllm_did_not_start(
    lorimer, base, variables, monkeypatch, arguments, cause, is_about_memory
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = ["engine.kind=vllm", f"engine.arguments={json.dumps(arguments)}"]
    result = lorimer("engine", "--model", base, "--port=0", *(f"--set={one}" for one in settings))
    last_line = result.err.splitlines()[-1]
    assert result.code == 1
    assert cause in last_line
    assert ("engine.gpu_share" in last_line) == is_about_memory


def teach(model, prompt, reply):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    tokens = torch.tensor([prompt + reply])
    labels = torch.tensor([[-100] * len(prompt) + reply])
    for _ in range(60):
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_cards_command_serves_the_model_as_it_was_trained(base, variables, tmp_path):
    """The server gives it the prompt that training did, and parses the tool call that it learnt."""
    template = load_template(base).with_thinking(False)
    tool = Tool("bash", "Runs a command.", make_text_schema("command"))
    call = ToolCall("bash", {"command": "touch done"})
    prompt = template.encode_prompt([Message("user", "Create the file.")], [tool])
    model = AutoModelForCausalLM.from_pretrained(base)
    teach(model, prompt, template.encode_reply(Message("assistant", "", (call,)), [tool]))
    trainer = load_trainer(base)
    trainer.policy.model.load_state_dict(model.state_dict())
    save_outputs(trainer, tmp_path)

    folder = str(tmp_path / "model")
    (port,) = free_ports(1)
    card = describe_serving(template, EpisodeConfig(thinking=False, temperature=0.2), gpus=0)
    command = [folder if word == "MODEL" else word for word in shlex.split(card.command)]
    command += ["--host=127.0.0.1", f"--port={port}", f"--max-model-len={CONTEXT_TOKENS}"]
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    request = {
        "model": folder,
        "messages": [{"role": "user", "content": "Create the file."}],
        "tools": [{"type": "function", "function": function}],
        "max_tokens": 80,
        "seed": 0,
        "return_token_ids": True,
    }
    url = f"http://127.0.0.1:{port}"
    with process(command, f"{url}/health", seconds=START_SECONDS, **variables):
        answer = urllib3.request("POST", f"{url}/v1/chat/completions", json=request, timeout=300).json()
        # If the model's own top_k were in force, only two tokens could come first.
        hot = request | {"temperature": 2.0, "max_tokens": 1, "messages": [{"role": "user", "content": "?"}]}
        first_tokens = set()
        for seed in range(12):
            other = urllib3.request(
                "POST", f"{url}/v1/chat/completions", json=hot | {"seed": seed}, timeout=300
            )
            first_tokens.update(other.json()["choices"][0]["token_ids"])

    assert answer["prompt_token_ids"] == prompt
    (parsed,) = answer["choices"][0]["message"]["tool_calls"]
    assert parsed["function"]["name"] == call.name
    assert json.loads(parsed["function"]["arguments"]) == call.arguments
    assert len(first_tokens) > 2

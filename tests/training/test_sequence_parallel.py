"""Four real ranks that share their passes, against one. test_ranks.py has the quicker cases of two ranks."""

import random

import pytest
import torch
from transformers import AutoConfig

from lorimer.core.errors import InputError
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch
from lorimer.model.architecture import build_empty_model
from lorimer.model.splitting import check_splittable
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from lorimer.training.settings import TrainConfig
from support.runs import read_json
from support.several_ranks import assert_same_update, moments, save_model_and_batch, train, train_on_ranks
from support.training import made_up_batch, save_model

FEWER_KEY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
MODELS = {
    # Each of four ranks has three query heads, and the middle two need two key heads each.
    "llama": {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 3},
    "qwen3": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "qwen3_moe": FEWER_KEY_HEADS,
    "gpt_oss": FEWER_KEY_HEADS,
    "qwen3_5_text": {
        **FEWER_KEY_HEADS,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
}
CHECKPOINTED = {"activation_checkpointing": True}
# The second minibatch has ratios other than 1, and GSPO pools them over replies that span several ranks.
TWO_MINIBATCHES = {"algorithm": "gspo", "minibatches": 2, "clip_low": 0.2, "clip_high": 0.2}
# The experts replay a made-up routing, under which the batch's logprobs were not computed.
REPLAYED = {"replay_routing": True, "max_mismatch": 9}
# The model, what is learnt, and how it is spread.
CASES = {
    "zero-1": ("qwen3", {}, {"zero_stage": 1}),
    "zero-2": ("llama", {}, {"zero_stage": 2}),
    "ppo": ("qwen3", {"algorithm": "ppo", "kl": 0.1}, {}),
    "experts": ("qwen3_moe", TWO_MINIBATCHES | REPLAYED, CHECKPOINTED),
    "lora": ("qwen3_moe", {"lora_rank": 3, "kl": 0.1} | REPLAYED, CHECKPOINTED),
    "sinks-and-windows": ("gpt_oss", {}, CHECKPOINTED),
    "hybrid": ("qwen3_5_text", {}, CHECKPOINTED),
    "hybrid-lora": ("qwen3_5_text", {"lora_rank": 3, "kl": 0.1}, CHECKPOINTED),
    "bfloat16": ("qwen3", {"precision": "bfloat16"}, CHECKPOINTED),
}
# With 2, two groups of two ranks run different passes, and one of them is sometimes the filler.
RANKS_TO_A_PASS = (4, 2)
LONG_EPISODE_TOKENS = 2000


def save_one_episode(folder, name, kind, call_lengths):
    """Save a model, and a batch of one episode whose calls each add and sample that many tokens."""
    save_model(folder / name, kind, **MODELS[kind])
    rng = random.Random(0)
    calls = [
        ModelCall(
            parent=index - 1 if index else None,
            added_token_ids=rng.choices(range(2, 300), k=length),
            completion_token_ids=rng.choices(range(2, 300), k=length),
            logprobs=[],
        )
        for index, length in enumerate(call_lengths)
    ]
    episode = made_up_batch().episodes[0].model_copy(update={"calls": calls})
    save(FolderStore(str(folder)), f"{name}.json", Batch(groups=[[episode]]))


def describe_case(name, model, settings, sharing, **more):
    spread = {"cpu_ranks": 4, "sequence_parallel": sharing}
    case = {"name": f"{name}-{sharing}", "model": model, "settings": settings | spread}
    return case | {"usual_thresholds": sharing == 2} | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequence")
    for kind, sizes in MODELS.items():
        save_model_and_batch(folder, kind, rewards=([1, 0, 0], [0, 1]), **sizes)
    save_one_episode(folder, "short", "qwen3_5_text", [3])
    for kind in ("qwen3_moe", "gpt_oss", "qwen3_5_text"):
        save_one_episode(folder, f"long-{kind}", kind, [LONG_EPISODE_TOKENS // 40] * 20)

    cases = []
    for sharing in RANKS_TO_A_PASS:
        cases += [describe_case(name, kind, what | how, sharing) for name, (kind, what, how) in CASES.items()]
        cases.append(describe_case("warm-start", "qwen3", {}, sharing, supervised=True))
        cases.append(describe_case("short", "short", {}, sharing, supervised=True))
        for kind in ("qwen3_moe", "gpt_oss", "qwen3_5_text"):
            name = f"long-{kind}"
            options = {"supervised": True, "counts_activations": True}
            cases.append(describe_case(name, name, {"zero_stage": 2}, sharing, **options))
    cases.append(describe_case("resumed", "qwen3_moe", TWO_MINIBATCHES | REPLAYED, 2, resume="experts-4"))
    train_on_ranks(folder, 4, cases)
    return folder


def assert_same_as_on_one_rank(folder, name, model, settings, slack=1, **options):
    train(folder, f"{name}-alone", model, settings, **options)
    for sharing in RANKS_TO_A_PASS:
        assert_same_update(folder / f"{name}-{sharing}", folder / f"{name}-alone", folder / model, slack)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ranks_that_share_passes_give_the_same_update_as_one(folder, name):
    kind, settings, _ = CASES[name]
    assert_same_as_on_one_rank(folder, name, kind, settings, slack=300 if name == "bfloat16" else 1)


@pytest.mark.slow
def test_the_shared_passes_did_replay_a_routing(folder):
    assert read_json(folder / "lora-4/updates.json")[0]["replayed_rate"] == 1


@pytest.mark.slow
def test_a_warm_start_is_the_same_as_on_one_rank(folder):
    assert_same_as_on_one_rank(folder, "warm-start", "qwen3", {}, supervised=True)


@pytest.mark.slow
def test_a_rank_may_have_fewer_tokens_than_the_convolution_reaches_or_none(folder):
    assert_same_as_on_one_rank(folder, "short", "short", {}, supervised=True)


@pytest.mark.slow
def test_a_state_resumes_with_another_number_of_ranks_to_a_pass(folder):
    resumed, unbroken = (moments(folder / name / "second") for name in ("resumed-2", "experts-4"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-6, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "qwen3_5_text"])
def test_a_ranks_activations_shrink_in_proportion(folder, kind):
    name = f"long-{kind}"
    assert_same_as_on_one_rank(folder, name, name, {}, supervised=True, counts_activations=True)

    def find_largest(case):
        return max(max(read_json(file)["activation_bytes"]) for file in (folder / case).glob("seen-*.json"))

    alone = find_largest(f"{name}-alone")
    for sharing in RANKS_TO_A_PASS:
        shared = find_largest(f"{name}-{sharing}")
        print(f"{kind}: {alone:,} bytes alone, and {shared:,} on each of {sharing} ranks")
        # The exchange adds a copy of attention's output, and copies of key heads where those are too few.
        assert alone / sharing < shared < 1.25 * alone / sharing


@pytest.mark.parametrize(
    ("kind", "sizes", "ranks", "expected"),
    [
        ("llama", {}, 3, "this model's 32 attention heads equally. Set it to a number that divides 32"),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 2}, 4, "model's 2 attention"),
        ("mamba", {}, 2, "because it has recurrent or linear-attention layers"),
        ("gemma2", {}, 2, "because its attention is of a kind of its own"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 2, "its rotary embedding"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_by_its_config(kind, sizes, ranks, expected):
    model = build_empty_model(AutoConfig.for_model(kind, num_hidden_layers=4, **sizes))
    check_splittable(model, 1, context_tokens=999)
    with pytest.raises(InputError, match=expected):
        check_splittable(model, ranks, context_tokens=999)


def test_the_setting_must_divide_the_ranks():
    assert TrainConfig(gpus=4, pods=2, sequence_parallel=2).data_parallel == 4
    with pytest.raises(ValueError, match="must divide the number of ranks, which is 6"):
        TrainConfig(gpus=6, sequence_parallel=4)

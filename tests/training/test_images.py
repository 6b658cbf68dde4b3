"""Episodes with images, sampled and trained as trees, against plain sequences in transformers."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from lorimer.core.errors import InputError
from lorimer.core.images import ImagePlace, PromptImage
from lorimer.core.records.episodes import Batch
from lorimer.gateway.template import build_template
from lorimer.inference.embedded import scheduler
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.model.images.encoder import ENCODER_TENSOR
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from lorimer.store.batches.reading import load_tokens
from lorimer.store.batches.writing import save_batch
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from lorimer.store.images import save_images
from lorimer.training.minibatch import split_batch
from lorimer.training.packing import assign_passes, build_chains, pack_chains
from support.models import save_tiny_model
from support.several_ranks import assert_same_update, moments, train, train_on_ranks
from support.training import load_trainer, save_outputs, tensors_in
from support.vision import (
    VISION_MODELS,
    picture,
    reference_logprobs,
    sample_group,
    save_vision_model,
    showing,
)

IN_CI = ("idefics3", "qwen3_vl")


def mark_others_slow(kinds):
    return [kind if kind in IN_CI else pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


@pytest.fixture(scope="module", params=mark_others_slow(VISION_MODELS))
def folder(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def batch(folder):
    return sample_group(Policy(folder))


def take_gradient(trainer, batch):
    """Train on a batch, and return its metrics and the gradient before clipping, by name in the files."""
    gradient = {}
    take_step = trainer.zero.step

    def note_and_step():
        parameters = trainer.policy.model.named_parameters()
        named = {name: one.grad.clone() for name, one in parameters if one.grad is not None}
        gradient.update(trainer.policy.layout.convert_to_stored(named))
        return take_step()

    trainer.zero.step = note_and_step
    return trainer.train_on_batch(batch, 1.0), gradient


def test_the_engine_samples_with_transformers_own_logprobs(folder, batch):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    for episode in batch.episodes:
        for call, expected in zip(episode.calls, reference_logprobs(model, folder, episode), strict=True):
            assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("trains_encoder", [False, True])
def test_the_trees_gradient_is_that_of_plain_sequences(folder, batch, trains_encoder):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    if trains_encoder and model.config.model_type == "qwen3_5":
        with pytest.raises(InputError, match="stays frozen"):
            load_trainer(folder, image_encoder=True)
        return
    trainer = load_trainer(folder, algorithm="grpo", image_encoder=trains_encoder, micro_batch_tokens=200)
    (minibatch,) = split_batch(batch.groups, trainer.algorithm, 0)
    metrics, gradient = take_gradient(trainer, batch)
    assert metrics.logprob_gap < 1e-4

    logprobs = [one for episode in batch.episodes for one in reference_logprobs(model, folder, episode)]
    (-torch.cat(logprobs) * minibatch.advantages * minibatch.loss_weights).sum().backward()
    named = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    expected = revert_weight_conversion(model, named)
    if not trains_encoder:
        expected = {name: one for name, one in expected.items() if not ENCODER_TENSOR.search(name)}
    assert any(map(ENCODER_TENSOR.search, gradient)) == trains_encoder
    torch.testing.assert_close(gradient, expected, atol=2e-5, rtol=1e-3)


def test_episodes_that_differ_only_in_pixels_part_at_the_image(batch):
    one, other = (episode.model_copy(update={"calls": episode.calls[:1]}) for episode in batch.episodes[:2])
    assert one.calls[0].added_token_ids == other.calls[0].added_token_ids
    assert one.calls[0].logprobs != other.calls[0].logprobs

    def count_nodes(*episodes):
        ((chains,),) = assign_passes(build_chains(episodes), 9999, 1)
        return len(pack_chains(chains).tokens)

    assert count_nodes(one, one) == count_nodes(one)
    assert count_nodes(one, other) == count_nodes(one) + count_nodes(other) - one.calls[0].images[0].start


def test_a_frozen_encoder_sees_each_image_once_for_sampling_and_training_together(folder, tmp_path):
    trainer = load_trainer(folder, micro_batch_tokens=100)
    store = FolderStore(str(tmp_path))
    for _ in range(2):
        save_batch(store, "batch.json", sample_group(trainer.policy))
        assert trainer.train_on_batch(load_tokens(store, "batch.json"), 1.0).logprob_gap < 1e-4
    assert trainer.policy.image_encoder.images_encoded == len(store.names("images")) == 4


@pytest.mark.parametrize("folder", ["idefics3"], indirect=True)
def test_the_engine_uses_a_trained_encoders_new_weights_and_they_are_saved(folder, tmp_path):
    trainer = load_trainer(folder, image_encoder=True, learning_rate=1e-2)
    for _ in range(2):
        assert trainer.train_on_batch(sample_group(trainer.policy), 1.0).logprob_gap < 1e-4
    save_outputs(trainer, tmp_path)
    before = tensors_in(folder)
    after = tensors_in(tmp_path / "model")
    assert any(not torch.equal(before[name], after[name]) for name in filter(ENCODER_TENSOR.search, before))
    assert Policy(tmp_path / "model").image_encoder


def sample_all(policy, prompts, cache_tokens=4096):
    async def ask():
        engine = EmbeddedEngine(policy, cache_tokens)
        samplings = [Sampling(4, 1.0, 0, images=tuple(prompt.images)) for prompt in prompts]
        tokens = [prompt.tokens for prompt in prompts]
        return await asyncio.gather(*map(engine.generate, tokens, samplings))

    return run_beside_model(ask())


def test_a_reply_is_the_same_in_a_batch_of_split_images_with_a_small_cache(folder, monkeypatch):
    policy = Policy(folder)
    template = build_template(policy)
    pairs = [(1, 2), (2, 1), (1, 1), (1, 2), (3, 2)]
    prompts = [template.render_prompt([showing(*map(picture, pair))], ()) for pair in pairs]
    alone = [sample_all(policy, [prompt])[0] for prompt in prompts]
    monkeypatch.setattr(scheduler, "_MAX_TOKENS_PER_PASS", 5)
    together = sample_all(policy, prompts, cache_tokens=2 * len(prompts[0].tokens))

    assert len({tuple(reply.logprobs) for reply in alone}) == 4
    for one, other in zip(alone, together, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def test_a_placeholder_that_the_policy_sampled_is_only_a_token(folder, batch):
    policy = Policy(folder)
    prompt = build_template(policy).render_prompt([showing(picture(1))], ())
    prompt.tokens.append(policy.layout.config.image_token_id)
    (reply,) = sample_all(policy, [prompt])
    changes = {
        "added_token_ids": prompt.tokens,
        "completion_token_ids": reply.tokens,
        "logprobs": reply.logprobs,
    }
    call = batch.episodes[0].calls[0].model_copy(update=changes | {"versions": []})
    episode = batch.episodes[0].model_copy(update={"calls": [call]})
    metrics = load_trainer(folder, skip_flat=False).train_on_batch(Batch(groups=[[episode]]), 1.0)
    assert metrics.tokens_computed and metrics.logprob_gap < 1e-4


@pytest.mark.parametrize("folder", ["qwen3_vl"], indirect=True)
def test_images_are_refused_by_a_model_that_would_see_other_tokens_or_none(folder, batch, tmp_path):
    with pytest.raises(InputError, match="reads text only"):
        load_trainer(save_tiny_model(tmp_path)).train_on_batch(batch, 1.0)

    episode = batch.episodes[0]
    call = episode.calls[0].model_copy(update={"images": [replace(episode.calls[0].images[0], max_edge=32)]})
    with pytest.raises(InputError, match="image processor makes"):
        load_trainer(folder).train_on_demonstrations([episode.model_copy(update={"calls": [call]})])

    placed = PromptImage(picture(1), ImagePlace(picture(1).name, 0, 1))
    engine = EmbeddedEngine(Policy(tmp_path), 99)
    with pytest.raises(ValueError, match="reads text only"):
        asyncio.run(engine.generate([5], Sampling(1, 1.0, 0, images=(placed,))))


CHECKPOINTED = {"activation_checkpointing": True}
# The model, what is learnt, and how it is spread over two ranks.
RANK_CASES = {
    "frozen": ("idefics3", {}, CHECKPOINTED),
    "trained": ("idefics3", {"image_encoder": True}, CHECKPOINTED),
    "trained-qwen": ("qwen3_vl", {"image_encoder": True}, CHECKPOINTED),
    "trained-zero-2": ("qwen3_vl", {"image_encoder": True}, {"zero_stage": 2, "sequence_parallel": 2}),
    "lora": ("qwen2_5_vl", {"lora_rank": 3, "kl": 0.1}, CHECKPOINTED),
    "split": ("qwen3_vl", {"kl": 0.1}, CHECKPOINTED | {"sequence_parallel": 2}),
    "hybrid": ("qwen3_5", {}, CHECKPOINTED | {"sequence_parallel": 2}),
}


@pytest.fixture(scope="module")
def after_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    store = FolderStore(str(folder))
    for kind in {kind for kind, _, _ in RANK_CASES.values()}:
        batch = sample_group(Policy(save_vision_model(folder / kind, kind)))
        # An episode without an image gives one rank a pass that needs no encoder.
        last = batch.episodes[0].calls[0]
        text = last.model_copy(
            update={
                "added_token_ids": [9] * 70,
                "images": [],
                "logprobs": [],
                "versions": [-1] * len(last.versions),
            }
        )
        batch.groups[0].append(batch.episodes[0].model_copy(update={"calls": [text]}))
        save(store, f"{kind}.json", batch)
        save_images(store, (image for episode in batch.episodes for image in episode.images.values()))
    cases = [
        {"name": name, "model": kind, "settings": what | how | {"cpu_ranks": 2}}
        for name, (kind, what, how) in RANK_CASES.items()
    ]
    train_on_ranks(folder, 2, cases)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", RANK_CASES)
def test_two_ranks_with_different_images_take_one_ranks_step(after_two_ranks, name):
    folder = after_two_ranks
    kind, what, _ = RANK_CASES[name]
    train(folder, f"{name}-alone", kind, what)
    assert_same_update(folder / name, folder / f"{name}-alone", folder / kind)
    assert any(map(ENCODER_TENSOR.search, moments(folder / name / "first"))) == ("image_encoder" in what)

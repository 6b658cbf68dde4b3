"""Tiny random vision models on the real vLLM, in bfloat16. `make test-vllm` runs these."""

import asyncio
import json
import os
from dataclasses import replace

import pytest
import torch

from lorimer.core.records.episodes import Batch
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.inference.remote import connect_engine
from lorimer.inference.weight_check.client import accept_weights, announce_check
from lorimer.inference.weight_sync import WeightsRef
from lorimer.training.distributed.weight_sender import WeightSender
from support.model_servers import model_server
from support.training import load_trainer, save_outputs
from support.vision import picture, play, play_group, save_vision_model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("LORIMER_TESTS_OFFLINE" not in os.environ, reason="it needs tests/vllm/offline.sh"),
]

# The largest mean gap between the logprobs for the same pixels, and the least for other pixels.
SAME = 0.03
OTHER = 0.1
# This cache of tensors holds about five of the tests' images.
SMALL_CACHE = ["--mm-processor-cache-gb", "0.0001"]
ARGUMENTS = {
    "idefics3": [],
    "qwen2_5_vl": [],
    "qwen3_vl": SMALL_CACHE,
    "qwen3_5": ["--no-enable-prefix-caching"],
}


@pytest.fixture(scope="module", params=list(ARGUMENTS))
def served(request, tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("base"), request.param)
    settings = ["engine.kind=vllm", f"engine.arguments={json.dumps(ARGUMENTS[request.param])}"]
    settings += ["train.precision=bfloat16", "train.lora_rank=8", "episode.context_tokens=1024"]
    with model_server(folder, *settings, seconds=1200, **os.environ) as (_, control):
        yield folder, control


def sample(served, player=play_group):
    folder, control = served
    template = load_template(folder)

    async def run():
        async with connect_engine(control.url, control.key, "any", template.stop_tokens) as engine:
            return await player(Gateway.from_config(EpisodeConfig(reply_tokens=12), engine, template, None))

    return asyncio.run(run())


def load(served, **settings):
    return load_trainer(served[0], precision="bfloat16", max_mismatch=99, skip_flat=False, **settings)


def measure_gap(trainer, batch, version=0):
    return trainer.train_on_batch(batch, 1.0, version).mismatch


def with_other_pixels(batch):
    def change(episode):
        others = {name: picture(99, (image.width, image.height)) for name, image in episode.images.items()}
        calls = [
            call.model_copy(
                update={"images": [replace(place, name=others[place.name].name) for place in call.images]}
            )
            for call in episode.calls
        ]
        return episode.model_copy(
            update={"calls": calls, "images": {one.name: one for one in others.values()}}
        )

    return Batch.arrange_like(batch, map(change, batch.episodes))


def test_replies_have_the_trainers_logprobs_for_their_own_pixels(served):
    batch = sample(served)
    gap = measure_gap(load(served), batch)
    gap_to_other = measure_gap(load(served), with_other_pixels(batch))
    print(f"{served[0]}: {gap:.4f} from the trainer, {gap_to_other:.3f} with other pixels")
    assert gap < SAME and gap_to_other > OTHER


def test_images_that_vllm_has_dropped_from_its_cache_are_sent_again(served):
    async def play_long(gateway):
        return Batch(groups=[[await play(gateway, 0, [picture(seed) for seed in range(10, 22)])]])

    assert measure_gap(load(served), sample(served, play_long)) < SAME


@pytest.mark.parametrize("kind", ["full", "adapter"])
def test_after_an_update_the_same_images_are_seen_with_the_new_weights(served, kind, tmp_path):
    folder, control = served
    control.load(WeightsRef(model=str(folder), version=0))
    sample(served)
    trains_encoder = kind == "full" and "qwen3_5" not in (folder / "config.json").read_text()
    trainer = load(served, lora_rank=8 * (kind == "adapter"), image_encoder=trains_encoder)
    torch.manual_seed(1)
    for parameter in trainer.policy.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.04 * torch.randn_like(parameter)

    announce_check(control, 1)  # The server then erases its weights before a full update, as in a run.
    if kind == "full":
        assert WeightSender(trainer, to_vllm=True).send(control, 1) is None
    else:
        save_outputs(trainer, tmp_path)
        control.load(
            WeightsRef(model=str(folder), adapter=str(tmp_path / "adapter"), version=1, keeps_model=True)
        )
    accept_weights(control)

    batch = sample(served)
    gap = measure_gap(trainer, batch, 1)
    gap_to_old = measure_gap(load(served), batch, 1)
    print(f"{folder}, {kind}: {gap:.4f} from the trainer, {gap_to_old:.3f} from the old")
    assert gap < SAME and gap_to_old > OTHER

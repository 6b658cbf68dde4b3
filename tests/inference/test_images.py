"""Images on their way to a model server."""

import asyncio
from dataclasses import replace

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.inference.engine import Sampling
from lorimer.inference.remote import connect_engine
from lorimer.model.policy import Policy
from support.embedded_server import server_in_this_process
from support.model_servers import replies
from support.models import save_tiny_model
from support.vision import picture, play_group, sample_group, save_vision_model, showing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def test_a_server_samples_what_the_embedded_engine_does(folder):
    template = load_template(folder)

    async def play(control):
        async with connect_engine(control.url, control.key, "any", template.stop_tokens) as engine:
            return await play_group(
                Gateway.from_config(EpisodeConfig(reply_tokens=5), engine, template, None)
            )

    with server_in_this_process(folder) as control:
        served = asyncio.run(play(control))
    for one, other in zip(served.episodes, sample_group(Policy(folder)).episodes, strict=True):
        assert one.images and one.prompts() == other.prompts()
        assert one.calls[-1].logprobs == pytest.approx(other.calls[-1].logprobs, abs=1e-4)


def test_a_server_refuses_images_that_do_not_fit_the_prompt(folder):
    prompt = load_template(folder).render_prompt([showing(picture(1))], ())
    (placed,) = prompt.images
    larger = replace(placed, image=picture(1, (64, 64)))
    with server_in_this_process(folder) as control:
        for images, problem in [
            ((placed.move(1),), "tokens for"),
            ((larger,), "tokens for"),
            ((placed, placed), "overlap"),
        ]:
            with pytest.raises(InfrastructureError, match=f"400.*{problem}"):
                replies(control, prompt.tokens, [Sampling(1, 1.0, 0, images=images)])


def test_no_image_goes_to_a_server_that_would_ignore_it(folder, tmp_path):
    prompt = load_template(folder).render_prompt([showing(picture(1))], ())
    with (
        server_in_this_process(save_tiny_model(tmp_path)) as control,
        pytest.raises(InfrastructureError, match="takes no images"),
    ):
        replies(control, [5], [Sampling(1, 1.0, 0, images=tuple(prompt.images))])

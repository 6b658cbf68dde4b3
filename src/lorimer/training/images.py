"""This module gives a pack the images of its chains, and lets the vision encoder be trained."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.core.images import PromptImage
from lorimer.model.images.encoder import ENCODER_TENSOR, ImageEncoder, map_encoder_tensors
from lorimer.model.images.inputs import PassImages, Stretch, describe_pass
from lorimer.model.loading.layout import ModelLayout
from lorimer.model.policy import Policy
from lorimer.store.images import PARALLEL_IMAGES
from lorimer.training.distributed.zero import set_parameter
from lorimer.training.packing import Chain, measure_shared_prefixes


def pack_images(chains: Sequence[Chain], encoder: ImageEncoder | None) -> PassImages | None:
    """Describe the images in the pack of these chains, or return None if it has none."""
    readers = {
        place.name: chain.episode.read_image for chain in chains if chain.episode for place in chain.images
    }
    if not readers:
        return None
    if encoder is None:
        raise InputError("these episodes were sampled with images, but this model reads text only")

    with ThreadPoolExecutor(PARALLEL_IMAGES) as pool:
        images = {image.name: image for image in pool.map(lambda name: readers[name](name), readers)}
    stretches = [
        Stretch(
            range(shared_length, len(chain.inputs)),
            [PromptImage(images[place.name], place) for place in chain.images],
        )
        for chain, shared_length in zip(chains, measure_shared_prefixes(chains), strict=True)
    ]
    return describe_pass(encoder.processor, stretches)


def unfreeze_image_encoder(encoder: ImageEncoder | None) -> None:
    if encoder is None or not encoder.is_in_model:
        raise InputError(
            "train.image_encoder needs a SmolVLM or Qwen-VL model. Qwen3.5's vision encoder stays frozen"
        )
    encoder.unfreeze()


def copy_image_encoder(folder: Path, policy: Policy) -> None:
    """Give a policy the encoder of the model in a folder. Every rank must call this."""
    layout = ModelLayout(folder)
    tensors = map_encoder_tensors(layout)
    for name, parameter in policy.model.named_parameters():
        if ENCODER_TENSOR.search(name):
            (stored_name,) = layout.convert_to_stored({name: parameter})
            set_parameter(parameter, tensors[stored_name].to(policy.device))

"""This module takes an update in plain transformers, with each model call as a sample of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, Idefics3ImageProcessorPil

from benchmarks.screenshots.work import IMAGE_EDGE
from lorimer.core.records.episodes import Episode
from lorimer.model.cpu_linear import speed_up_linear_layers


@dataclass
class Update:
    """An Update holds what one optimizer step cost, and the gradient of the language model's last layer."""

    seconds: float
    encoding_seconds: float
    images: int
    tokens: int
    gradient: torch.Tensor


def read_last_gradient(model: Any) -> torch.Tensor:
    """Return the direction of the last layer's gradient. Only Lorimer clips its length."""
    parameters = model.get_decoder().layers[-1].parameters()
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
    return torch.nn.functional.normalize(gradient, dim=0)


def update_per_call(folder: Path, episodes: Sequence[Episode]) -> Update:
    """Like Lorimer, this freezes the encoder, uses oneDNN, and computes the logits of replies alone."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    speed_up_linear_layers(model)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": IMAGE_EDGE})
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-6, fused=True)

    encoding_seconds = 0.0
    image_count = 0
    token_count = 0
    started = time.perf_counter()
    for episode in episodes:
        screenshots = []
        for call, prompt in zip(episode.calls, episode.prompts(), strict=True):
            screenshots += [episode.images[place.name].decode() for place in call.images]
            encoding_started = time.perf_counter()
            pixels = processor(screenshots, return_tensors="pt")
            features = model.model.get_image_features(**pixels, return_dict=True)
            encoding_seconds += time.perf_counter() - encoding_started

            reply = torch.tensor(call.completion_token_ids)
            tokens = torch.tensor([prompt + call.completion_token_ids[:-1]])
            output = model(
                tokens, mm_encoder_outputs={"image": features}, logits_to_keep=len(reply), use_cache=False
            )
            torch.nn.functional.cross_entropy(output.logits[0], reply, reduction="sum").backward()
            image_count += len(screenshots)
            token_count += tokens.shape[1]
    optimizer.step()
    seconds = time.perf_counter() - started
    return Update(seconds, encoding_seconds, image_count, token_count, read_last_gradient(model))

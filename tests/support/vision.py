"""Tiny random vision models with their makers' chat templates, and what transformers makes of images."""

import io
import random

import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from lorimer.core.images import read_image
from lorimer.core.records.calls import build_prompts
from lorimer.core.records.episodes import Batch, Episode
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import build_template, load_template
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.model.thread import run_beside_model
from lorimer.store.images import load_image
from support.models import ScriptedEngine, chat_template_of, tiny_tokenizer

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOL = ("idefics3", "smolvlm")
VISION_MODELS = (*SMOL, "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5")

_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATES = {
    "qwen2_vl": "qwen2_5_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "idefics3": "smolvlm",
}

# vLLM's CPU kernels need sizes that are multiples of 32.
_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
_INTERLEAVED = {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_interleaved": True}}
_OWN_TEXT = {
    "qwen2_vl": _MROPE,
    "qwen2_5_vl": _MROPE,
    "qwen3_vl": _INTERLEAVED,
    "qwen3_vl_moe": _INTERLEAVED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5": {
        "layer_types": ["full_attention", "linear_attention"],
        "rope_parameters": _INTERLEAVED["rope_parameters"] | {"mrope_section": [2, 1, 1]},
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
}
_SMOL_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMOL_VISION |= {"image_size": 32, "patch_size": 8}
_QWEN_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
_QWEN3_VISION = _QWEN_VISION | {"out_hidden_size": 64, "num_position_embeddings": 16}
_VISION = {
    **dict.fromkeys(SMOL, _SMOL_VISION),
    "qwen2_vl": {"depth": 2, "embed_dim": 64, "hidden_size": 64, "num_heads": 2, "patch_size": 8},
    "qwen2_5_vl": _QWEN_VISION | {"out_hidden_size": 64, "window_size": 32, "fullatt_block_indexes": [1]},
    "qwen3_vl": _QWEN3_VISION | {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": _QWEN3_VISION | {"deepstack_visual_indexes": [0]},
    "qwen3_5": _QWEN3_VISION,
}


def save_vision_model(folder, kind):
    tokenizer = tiny_tokenizer(chat_template_of(_TEMPLATES.get(kind, kind)))
    names = _SMOL_TOKENS if kind in SMOL else _QWEN_TOKENS
    tokenizer.add_tokens(names, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(names)
    if kind in SMOL:
        tokenizer.eos_token = "<end_of_utterance>"
        whole = {"image_token_id": ids[0], "scale_factor": 2, "pad_token_id": 0}
        settings = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    else:
        roles = ("image", "video", "vision_start", "vision_end")
        whole = {f"{role}_token_id": token for role, token in zip(roles, ids, strict=True)}
        settings = {"size": {"shortest_edge": 256, "longest_edge": 16384}, "patch_size": 8}

    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 0}
    text = _TEXT | tokens | {"eos_token_id": tokenizer.eos_token_id} | _OWN_TEXT.get(kind, {})
    vision = _VISION[kind] | {"initializer_range": 0.1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **whole)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _processor_class(kind)(**settings).save_pretrained(folder)
    return folder


def _processor_class(kind):
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}.get(kind, "Qwen2VL")
    return getattr(transformers, f"{name}ImageProcessorPil")


def picture(seed, size=(48, 32), kind="PNG"):
    """Coloured blocks. Pictures of one size have the same tokens, and differ only in their pixels."""
    blocks = PIL.Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    file = io.BytesIO()
    blocks.resize(size, PIL.Image.Resampling.NEAREST).save(file, kind)
    return read_image(file.getvalue())


def showing(*images, text="Look: ", role="user"):
    return Message(role, text + "".join(image.reference for image in images), images=images)


def scripted_vision_gateway(folder, replies, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = ScriptedEngine(tokenizer, replies)
    return Gateway.from_config(EpisodeConfig(**settings), engine, load_template(folder), None)


async def play(gateway, seed, screenshots, kept=None, reward=0.0):
    """Show one screenshot in each turn. With `kept`, only that many of the latest stay in the history."""
    recording = gateway.open_episode(seed)
    turns = []
    for screenshot in screenshots:
        turns.append([showing(screenshot)])
        for turn in turns[:-kept] if kept else ():
            turn[0] = Message("user", "An old screenshot.")
        reply = await recording.complete(Request([message for turn in turns for message in turn]))
        turns[-1].append(reply.message)
    calls = recording.calls
    return Episode(
        task="t", harness="h", reward=reward, ending="", calls=calls, transcript=[], images=recording.images
    )


async def play_group(gateway):
    """Four episodes. The first two differ only in their pixels, and the last drops its old screenshots."""
    first, second, wide, tall = picture(1), picture(2), picture(3, (80, 16)), picture(4, (32, 64))
    episodes = [
        await play(gateway, 0, [first, tall], reward=1),
        await play(gateway, 0, [second, tall]),
        await play(gateway, 1, [first, wide, first], reward=0.5),
        await play(gateway, 2, [first, second, tall], kept=1),
    ]
    return Batch(groups=[episodes])


def sample_group(policy):
    engine = EmbeddedEngine(policy, 4096, version=0)
    config = EpisodeConfig(reply_tokens=5)
    return run_beside_model(play_group(Gateway.from_config(config, engine, build_template(policy), None)))


def list_prompt_images(episode, index):
    call = episode.calls[index]
    earlier = [] if call.parent is None else list_prompt_images(episode, call.parent)
    return earlier + [episode.images[place.name] for place in call.images]


def reference_logprobs(model, folder, episode):
    """Yield each call's logprobs, as transformers computes them from a plain sequence and its image files."""
    kind = model.config.model_type
    processor = _processor_class(kind).from_pretrained(folder)
    for index, prompt in enumerate(build_prompts(episode.calls)):
        completion = episode.calls[index].completion_token_ids
        tokens = torch.tensor([prompt + completion[:-1]])
        pictures = [PIL.Image.open(io.BytesIO(image.data)) for image in list_prompt_images(episode, index)]
        inputs = dict(processor([pictures] if kind in SMOL else pictures, return_tensors="pt"))
        if kind not in SMOL:
            inputs["mm_token_type_ids"] = (tokens == model.config.image_token_id).int()
        logits = model(input_ids=tokens, use_cache=False, **inputs).logits[0, len(prompt) - 1 :]
        yield logits.log_softmax(-1)[range(len(completion)), completion]


def with_stored_images(batch, store):
    """JSON does not carry a batch's images."""

    def restore(episode):
        names = [place.name for call in episode.calls for place in call.images]
        return episode.model_copy(update={"images": {name: load_image(store, name) for name in names}})

    return Batch.arrange_like(batch, map(restore, batch.episodes))

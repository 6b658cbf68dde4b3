"""This module builds the arguments and the environment variables with which vLLM is started."""

import json
import os
from pathlib import Path

from lorimer.inference.engine import MODEL_NAME
from lorimer.inference.settings import BackendOptions, EngineConfig
from lorimer.model.loading.layout import ModelLayout
from lorimer.model.rope_scaling import choose_rope_scaling

# vLLM accepts only these values for --max-lora-rank.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_VLLM_VARIABLES = {
    # vLLM listens on loopback, and a key that the user has set for some other vLLM would lock us out.
    "VLLM_API_KEY": "",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It compiles at the first request, which needs nvcc.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # So does this, on several GPUs. vLLM then uses its own all-reduce.
}


def build_serve_arguments(
    layout: ModelLayout, port: int, config: EngineConfig, options: BackendOptions, context_tokens: int
) -> list[str]:
    flags: dict[str, object] = {
        "--served-model-name": MODEL_NAME,
        "--host": "127.0.0.1",
        "--port": port,
        "--tensor-parallel-size": max(config.gpus, 1),
        "--max-model-len": context_tokens,
        "--gpu-memory-utilization": config.gpu_share,
        "--dtype": options.precision or "bfloat16",
        "--generation-config": "vllm",  # The model's own config would narrow what is sampled.
        "--logprobs-mode": "processed_logprobs",  # These are after temperature, like the trainer's.
        # Beside Mistral's own files, vLLM would choose those, whose names are not the trainer's.
        "--config-format": "hf",
        "--load-format": "hf",
    }
    rope_scaling = choose_rope_scaling(layout.config, context_tokens)
    overrides = rope_scaling.describe_changes(layout.config) if rope_scaling else {}
    if not layout.config.architectures:
        overrides["architectures"] = [layout.architecture]
    if overrides:
        flags["--hf-overrides"] = json.dumps(overrides)

    is_quantised = hasattr(layout.config, "quantization_config")
    if layout.config.model_type == "gpt_oss" and not is_quantised:
        flags["--worker-extension-cls"] = "lorimer_gpt_oss.WorkerExtension"

    switches = ["--disable-uvicorn-access-log"]  # It has a line for each reply.
    if options.max_images:
        flags["--limit-mm-per-prompt"] = json.dumps({"image": options.max_images, "video": 0})
        switches.append("--enable-scale-out")  # This opens the route that takes token ids with pixels.
        switches.append("--no-mm-device-do-normalize")  # Those pixels have been normalised already.
    else:
        switches.append("--language-model-only")  # A vision encoder would only take memory.
    switches.append("--enable-prompt-tokens-details")  # Each reply then says how much was cached.
    if options.returns_routing:
        switches.append("--enable-return-routed-experts")
    if options.lora_rank:
        flags["--max-lora-rank"] = min(rank for rank in _LORA_RANKS if rank >= options.lora_rank)
        switches.append("--enable-lora")
    else:
        flags["--weight-transfer-config"] = json.dumps({"backend": "nccl"})

    flag_arguments = []
    for flag, value in flags.items():
        flag_arguments += [flag, str(value)]
    return ["serve", str(layout.folder), *flag_arguments, *switches, *config.arguments]


def build_variables() -> dict[str, str]:
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("in_vllm"))]
    return _VLLM_VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}

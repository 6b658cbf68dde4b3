"""This module builds the small files that make a checkpoint's folder a model in MLflow's format.

They describe it as a chat model of MLflow's own transformers flavour, so loading it needs no Lorimer.
MLflow's `save_model` would write the same, but only around a new copy of the weights.
"""

import json
import platform
from importlib.metadata import version
from pathlib import Path

import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types.llm import CHAT_MODEL_INPUT_SCHEMA, CHAT_MODEL_OUTPUT_SCHEMA
from packaging.version import Version

from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import load_template
from lorimer.model.loading.side_files import read_side_files
from lorimer.runs import outputs
from lorimer.store.checksums import YAML_COMMENT, append_checksum_line

_CHAT_TASK = "llm/v1/chat"
_PACKAGES = ("mlflow", "transformers", "torch", "accelerate")


def build_support_files(folder: Path) -> dict[str, bytes]:
    """Return the files that MLmodel refers to, by name. `folder` need not hold the weights."""
    # The flavour looks for the tokenizer in a folder of its own.
    files = {
        f"{outputs.MLFLOW_TOKENIZER}/{name}": data
        for name, data in read_side_files(folder).items()
        if "/" not in name
    }
    requirements = [f"{name}=={Version(version(name)).public}" for name in _PACKAGES]
    environment = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": [f"-r {outputs.MLFLOW_REQUIREMENTS}"],
    }
    files[outputs.MLFLOW_REQUIREMENTS] = append_checksum_line("\n".join(requirements), YAML_COMMENT)
    files[outputs.MLFLOW_ENVIRONMENT] = append_checksum_line(yaml.safe_dump(environment), YAML_COMMENT)
    return files


def build_mlmodel(folder: Path, episode: EpisodeConfig) -> bytes:
    """Return the MLmodel file, which says how to load the model, and to sample as it was trained."""
    signature = ModelSignature(CHAT_MODEL_INPUT_SCHEMA, CHAT_MODEL_OUTPUT_SCHEMA)
    model = Model(signature=signature, metadata={"task": _CHAT_TASK})
    config = json.loads((folder / "config.json").read_bytes())
    model.add_flavor(
        "transformers",
        task="text-generation",
        inference_task=_CHAT_TASK,
        instance_type="TextGenerationPipeline",
        transformers_version=version("transformers"),
        pipeline_model_type=(config.get("architectures") or ["AutoModelForCausalLM"])[0],
        model_binary=".",
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
    )
    sampling = {
        "max_new_tokens": episode.reply_tokens,
        "eos_token_id": sorted(load_template(folder).stop_tokens),
        "add_special_tokens": False,  # the chat template has added them
        "do_sample": True,
        "temperature": episode.temperature,
        # The model's own generation config would cut off tokens that training sampled.
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
    }
    model.add_flavor(
        "python_function",
        loader_module="mlflow.transformers",
        python_version=platform.python_version(),
        env={"virtualenv": outputs.MLFLOW_ENVIRONMENT},
        config=sampling,
    )
    return append_checksum_line(model.to_yaml(), YAML_COMMENT)

"""This module makes the smoke run's model, tasks and config. They need no model hub and no other image."""

from collections.abc import Sequence
from pathlib import Path

from lorimer.config.loading import LoadedConfig, build_config

NAME = "lorimer-smoke"
# The stage image does not run as root, so its user could not create a folder such as /app.
_WORK_FOLDER = "/var/tmp/app"
_END_OF_TURN = "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_smoke_config(folder: Path, overrides: Sequence[str]) -> LoadedConfig:
    """Return the config of one step on two episodes, for the inputs that `write_inputs` puts in a folder."""
    values = {
        "model": str(folder / "model"),
        "tasks": str(folder / "tasks"),
        "rounds": 1,
        "harness": {"train": ["S0T0O0C0W0"], "held_out": []},
        "episode": {"max_turns": 1, "reply_tokens": 8},
        "sandbox": {"memory_mb": 256},
        "curriculum": {"probes": 0, "select": 0},
        # A random model solves nothing. Its flat group is kept, so that the trainer still takes a step.
        "train": {"steps": 1, "tasks_per_step": 1, "group_size": 2, "skip_flat": False},
        "evaluation": {"episodes": 1, "held_out": ["held-out"]},
        "engine": {"memory_mb": 1024},
        "tracking": {"experiment": NAME, "model_name": NAME},
    }
    return build_config(values, "the smoke run's config", overrides, "--set")


def write_inputs(folder: Path, stage_image: str) -> None:
    """Write a tiny random model, and two tasks that run in the stage image."""
    _write_model(folder / "model")
    _write_task(folder / "tasks/seen", stage_image, "Create an empty file named plum.", "plum")
    _write_task(folder / "tasks/held-out", stage_image, "This folder lacks the file fig. Add it.", "fig")


def _write_task(folder: Path, image: str, instruction: str, file_name: str) -> None:
    files = {
        "task.toml": 'schema_version = "1.4"\n',
        "instruction.md": f"{instruction}\n",
        "environment/Dockerfile": f"FROM {image}\nWORKDIR {_WORK_FOLDER}\n",
        "solution/solve.sh": f"#!/bin/bash\ntouch {file_name}\n",
        "tests/test.sh": (
            "#!/bin/bash\n"
            f"if [ -f {_WORK_FOLDER}/{file_name} ]; then reward=1; else reward=0; fi\n"
            "echo $reward > /logs/verifier/reward.txt\n"
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _write_model(folder: Path) -> None:
    """Write a Llama whose tokens are bytes. Its weights are always the same, so it is uploaded only once."""
    import torch  # These are slow to import.
    from safetensors.torch import save_file
    from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {token: index for index, token in enumerate([*bytes_to_unicode().values(), _END_OF_TURN])}
    tokenizer = GPT2Tokenizer(
        vocab=vocabulary,
        merges=[],
        unk_token=_END_OF_TURN,
        bos_token=_END_OF_TURN,
        eos_token=_END_OF_TURN,
        chat_template=_CHAT_TEMPLATE,
    )
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="float32",
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=vocabulary[_END_OF_TURN],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        weights = LlamaForCausalLM(config).state_dict()

    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # The model's own `save_pretrained` would import DeepSpeed, which is slow and prints to standard output.
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

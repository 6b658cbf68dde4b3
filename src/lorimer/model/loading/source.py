"""This module finds a model's files. It does not import torch, so that a wrong name is refused at once."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from lorimer.core.errors import InputError, first_line
from lorimer.core.mounts import MODEL_CACHE_VARIABLE
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import fetch_folder

WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf", ".onnx")
SINGLE_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# A trained model inherits these files too.
# config.json is here again because the client warns if no file matches.
_FOR_EXPORTS = ["config.json", "*.py", "LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja"]
# Mistral publishes its weights a second time, in a format of its own.
_NOT_DOWNLOADED = ["*/*", "consolidated*.safetensors"]
# A fingerprint reads this many samples of this size from each file.
_SAMPLES = 256
_SAMPLE_BYTES = 4096


def locate_model(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """Return a model's local folder, after downloading it if it is in S3 or on Hugging Face.

    With `weights=False`, only the small files are fetched and checked.
    """
    cache = os.environ.get(MODEL_CACHE_VARIABLE)
    if weights and cache and model.startswith("s3://"):
        from lorimer.store.cache import fetch_cached_folder

        folder = fetch_cached_folder(model, Path(cache))
    else:
        folder = fetch_folder(model, () if weights else WEIGHTS)

    if not folder.exists():
        can_only_be_a_path = model.startswith(("/", ".", "~")) or model.count("/") > 1
        if can_only_be_a_path:
            raise InputError(f"there is no folder {model}")
        folder = _download_from_hub(model, revision, weights)

    _check_is_a_model(folder, model)
    if weights:
        verify_checksums(folder, model)
        list_weight_files(folder)
    return folder


def _download_from_hub(model: str, revision: str | None, weights: bool) -> Path:
    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        is_cached = isinstance(try_to_load_from_cache(model, SINGLE_FILE, revision=revision), str)
        if is_cached or not sys.stderr.isatty():
            disable_progress_bars()
        folder = Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=_NOT_DOWNLOADED
            )
        )
        with suppress(LocalEntryNotFoundError):  # offline, a cache without these will do
            snapshot_download(model, revision=folder.name, allow_patterns=_FOR_EXPORTS)
    except Exception as error:  # the client raises its own, its HTTP library's and the system's
        cause = first_line(error)
        raise InputError(f"{model} is not a folder, and Hugging Face did not provide it ({cause})") from error
    return folder


def _check_is_a_model(folder: Path, model: str) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{model} holds a LoRA adapter ({ADAPTER_CONFIG}); merge it into its base, and give that model. "
            "A run keeps the merged `model` beside each round's `adapter`"
        )
    if (folder / "config.json").is_file():
        return
    if (folder / "run.json").is_file():
        raise InputError(f"{model} is a run; give its model, {model.rstrip('/')}/model")
    raise InputError(f"{model} holds no config.json, so it is not a transformers model")


def list_weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would read, and refuse a folder that lacks one."""
    single = folder / SINGLE_FILE
    index = folder / WEIGHTS_INDEX
    if not index.is_file():
        if single.is_file():
            return [single]
        raise InputError(f"{folder} holds no .safetensors weights: neither {SINGLE_FILE} nor {WEIGHTS_INDEX}")
    try:
        files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of shards") from error
    if single.is_file():
        # Saving shards over a single file leaves that file, and transformers would go on reading it.
        if any(file != single and file.is_file() for file in files):
            raise InputError(
                f"{folder} holds two sets of weights, {SINGLE_FILE} and the shards that {WEIGHTS_INDEX} "
                "lists; remove the set that is out of date"
            )
        return [single]
    missing = [file.name for file in files if not file.is_file()]
    if missing:
        raise InputError(f"{folder} lacks {', '.join(missing)}, which its {WEIGHTS_INDEX} lists")
    return files


def fingerprint(folder: Path) -> str:
    """Return a hash that tells models apart cheaply, from their config and samples of their weights."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for offset in _sample_offsets(path.stat().st_size):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def fingerprint_in_s3(location: str) -> str:
    """Return the `fingerprint` of a model in S3, without fetching all its weights."""
    from lorimer.store.s3 import S3Store

    store = S3Store(location)
    names = [name for name in store.names() if name.endswith(".safetensors")]
    if not names:
        raise InputError(f"{location} holds no .safetensors weights")
    samples = (sample for name in names for sample in store.samples(name, _sample_offsets, _SAMPLE_BYTES))
    return hashlib.sha256(b"".join([store.read("config.json"), *samples])).hexdigest()


def _sample_offsets(size: int) -> range:
    return range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES))

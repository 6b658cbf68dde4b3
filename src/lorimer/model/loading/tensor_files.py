"""This module reads and writes single safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from lorimer.core.errors import InputError, first_line


def read_header(file: Path) -> dict[str, Tensor]:
    """Return a file's tensors on the meta device."""
    try:
        header: dict[str, Tensor] = load_state_dict(str(file), map_location="meta")
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{file} is not a whole safetensors file: {first_line(error)}") from error
    return header


def map_tensors(file: Path, names: list[str]) -> dict[str, Tensor]:
    """Return those tensors memory-mapped from the file, so they take no memory until they are read."""
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in names}


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Write a file with the usual permissions. safetensors alone would let no other user read it."""
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # this is how it reports a full disk
        raise OSError(f"{file}: {error}") from error
    file.chmod(mode)

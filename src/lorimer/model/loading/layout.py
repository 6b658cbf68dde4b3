"""This module checks the tensors in a model's folder, and maps their names on disk to those in memory.

transformers fills a checkpoint's gaps with random weights. Under ZeRO-3, it also reports neither stray
tensors nor which renamings it used. So loading is first given a dry run on the meta device, from the files'
headers alone.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lorimer.core.errors import InputError, LorimerError, first_line
from lorimer.model.architecture import build_empty_model
from lorimer.model.loading.requirements import refuse_quantised_model
from lorimer.model.loading.source import list_weight_files
from lorimer.model.loading.tensor_checks import Shape, refuse_faults
from lorimer.model.loading.tensor_files import map_tensors, read_header
from lorimer.model.tokenizer import check_vocabulary, load_model_config, load_tokenizer

# Early versions of transformers stored these constants of attention beside the weights.
_OLD_MASKS = re.compile(r"\.(attn|attention)\.(masked_)?bias$")


class ModelLayout:
    """A ModelLayout describes a model's folder. Creating one refuses a folder that is not complete.

    Under ZeRO-3, create it before the block in which the model is loaded and sharded.

    `stored` has each tensor of the folder, and `skeleton` is the model that Lorimer runs. Both are on the
    meta device. Of some multimodal models, such as Qwen3.5, Lorimer runs only the language model.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = load_model_config(folder)
        self._headers = {file: read_header(file) for file in list_weight_files(folder)}
        self.stored = {name: tensor for header in self._headers.values() for name, tensor in header.items()}
        self._check_causal()

        with explain_load_errors(folder):
            self.skeleton = build_empty_model(self.config)
            is_part = type(self.skeleton.config) is not type(self.config)
            self._full_model = (
                build_empty_model(self.config, AutoModelForImageTextToText) if is_part else self.skeleton
            )
            # Only its quantiser knows which tensors a quantised model should have.
            if not self._quantisation:
                self._check_tensors(is_part)

    @property
    def _quantisation(self) -> str | None:
        settings = getattr(self.config, "quantization_config", None)
        return settings.get("quant_method", "unknown") if settings else None

    @property
    def architecture(self) -> str:
        """The name of the class that config.json describes."""
        return type(self._full_model).__name__

    @property
    def shapes_in_memory(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    def _check_causal(self) -> None:
        """Refuse a masked model. transformers would open RoBERTa, and let a token see those after it."""
        for name in self.config.architectures or []:
            if name.endswith("ForMaskedLM"):
                raise InputError(f"{self.folder} holds a {name}, which is not a causal language model")

    def _check_tensors(self, is_part: bool) -> None:
        """Check the tensors. `is_part` says that the skeleton is only a multimodal model's text part."""
        tied = [names for names in _group_by_tensor(self.skeleton) if len(names) > 1]
        self.skeleton, report = self._dry_run_load(self.skeleton)
        unexpected = report["unexpected_keys"]
        if is_part and unexpected:  # they may belong to another part
            unexpected = self._dry_run_load(self._full_model)[1]["unexpected_keys"]
        refuse_faults(
            f"the tensors in {self.folder} do not match its config.json",
            report["missing_keys"],
            [name for name in unexpected if not _OLD_MASKS.search(name)],
            report["mismatched_keys"],
        )
        self._check_floating_point()
        self._check_shards_agree()
        for names in tied:
            self._check_tied(list(self.convert_to_stored(names)))

    def _check_floating_point(self) -> None:
        """Refuse integer weights, which transformers would take for the values instead of quantised ones."""
        for name, tensor in self.convert_to_stored(self.skeleton.state_dict()).items():
            dtype = self.stored[name].dtype
            if tensor.is_floating_point() and not dtype.is_floating_point:
                raise InputError(
                    f"{self.folder} stores {name} as {dtype}, but its config.json has no quantization_config"
                )

    def _check_shards_agree(self) -> None:
        """Refuse two different copies of a tensor, since each library takes whichever it reads last."""
        counts = Counter(name for header in self._headers.values() for name in header)
        for name, count in counts.items():
            if count > 1 and self._copies_differ([name]):
                raise InputError(f"two shards in {self.folder} hold different values of {name}")

    def _check_tied(self, names: list[str]) -> None:
        """Refuse two different tensors for a tied weight. transformers would use both, and vLLM one."""
        if len(names) > 1 and self._copies_differ(names):
            raise InputError(
                f"{self.folder} holds different values for {' and '.join(names)}, which its config.json "
                "ties together. If both are right, set tie_word_embeddings to false there"
            )

    def _copies_differ(self, names: list[str]) -> bool:
        first, *others = (tensor for _, tensor in self._iter_tensors(set(names)))
        return not all(torch.equal(first.to(other.dtype), other) for other in others)

    def _iter_tensors(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        for file, header in self._headers.items():
            names_in_file = sorted(names.intersection(header))
            if names_in_file:
                yield from map_tensors(file, names_in_file).items()

    def _dry_run_load(self, empty: PreTrainedModel) -> tuple[PreTrainedModel, dict[str, Any]]:
        try:
            with silence_warnings():
                loaded: Any = type(empty).from_pretrained(
                    None,
                    config=empty.config,
                    state_dict=dict(self.stored),
                    device_map="meta",
                    use_kernels=False,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
        except RuntimeError as error:
            if "conversion" not in str(error):
                raise
            raise InputError(
                f"the tensors in {self.folder} do not fit together; one of its experts may lack a part"
            ) from error
        model, report = loaded
        return model, report

    def check_trainable(self) -> None:
        """Refuse a model whose trained weights could not be written in this layout."""
        if self._quantisation:  # otherwise the folder is not read, since a copy from S3 may be gone by now
            refuse_quantised_model(self.folder)
        groups = _group_by_tensor(self.skeleton)
        untied: dict[str, Tensor] = {}
        for group in groups:
            if len(group) == 1:
                untied |= group
        unwritable = [name for name in self._revert_conversion(untied) if not self._find_stored_name(name)]
        for tied in groups:
            if len(tied) > 1 and not self.convert_to_stored(tied):
                unwritable.extend(tied)
        problem = f"transformers cannot write {self.folder} back under its own names, so it cannot be trained"
        refuse_faults(problem, unwritable)

    def convert_to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return some of the model's tensors as the folder has them: renamed, with fused experts split.

        Of the names of a tied weight, only those that the folder has are kept.
        """
        named = (
            (self._find_stored_name(name), tensor)
            for name, tensor in self._revert_conversion(tensors).items()
        )
        return {name: tensor for name, tensor in named if name}

    def _revert_conversion(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reverted: dict[str, Tensor] = revert_weight_conversion(self.skeleton, dict(tensors))
        return reverted

    def _find_stored_name(self, name: str) -> str | None:
        """Return a tensor's name in the folder, if it is there.

        transformers adds or drops the base model's prefix as it loads, and does not undo that.
        """
        prefix = f"{self.skeleton.base_model_prefix}."
        candidates = (name, name.removeprefix(prefix), prefix + name)
        return next((candidate for candidate in candidates if candidate in self.stored), None)

    @cached_property
    def loaded_names(self) -> list[str]:
        """The names in the folder of the tensors that the model holds."""
        return list(self.convert_to_stored(self.skeleton.state_dict()))

    def map_tensors(self, names: set[str]) -> dict[str, Tensor]:
        """Map tensors from their files. They take no memory until they are read, and outlive the folder."""
        return dict(self._iter_tensors(names))

    def map_unloaded_tensors(self) -> dict[str, Tensor]:
        """Map the tensors that the model does not load, such as Qwen3.5's vision encoder."""
        if self._quantisation:
            return {}
        return self.map_tensors(self.stored.keys() - self.loaded_names)

    def convert_to_full_name(self, name: str) -> str:
        """Return a decoder module's name in the class that config.json describes, which vLLM uses."""
        skeleton_path, full_path = self._decoder_paths
        if name.startswith(skeleton_path):
            return full_path + name.removeprefix(skeleton_path)
        return name

    @cached_property
    def _decoder_paths(self) -> tuple[str, str]:
        if self._full_model.config_class is self.skeleton.config_class:
            return "", ""
        return _find_decoder_path(self.skeleton), _find_decoder_path(self._full_model)


@contextmanager
def explain_load_errors(folder: Path) -> Iterator[None]:
    """Turn any library's error in this block into an InputError that names the folder."""
    transformers.logging.disable_progress_bar()
    try:
        yield
    except LorimerError:
        raise
    except Exception as error:  # each file format raises errors of its own
        raise InputError(f"{folder} does not load as a causal language model: {first_line(error)}") from error


@contextmanager
def silence_warnings() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _group_by_tensor(model: PreTrainedModel) -> list[dict[str, Tensor]]:
    """Group the model's state by tensor. A tied weight is a group with several names."""
    groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups[id(tensor)][name] = tensor
    return list(groups.values())


def _find_decoder_path(model: PreTrainedModel) -> str:
    embeddings = model.get_input_embeddings()
    name: str = next(name for name, module in model.named_modules() if module is embeddings)
    return name.rpartition(".")[0] + "."


def inspect_model_folder(folder: Path) -> ModelLayout:
    """Check a folder's tensors and tokenizer against its config, without loading the weights."""
    layout = ModelLayout(folder)
    with explain_load_errors(folder):
        check_vocabulary(load_tokenizer(folder), layout.config)
    return layout

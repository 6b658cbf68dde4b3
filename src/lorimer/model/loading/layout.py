"""Which tensors a model's folder holds, and what they are called there and in memory.

transformers fills a checkpoint's gaps with random weights, and under ZeRO-3 it notes neither stray tensors
nor which renamings it used. So loading is first rehearsed on the meta device, from the files' headers alone.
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
from lorimer.model.loading.source import list_weight_files
from lorimer.model.loading.tensor_checks import Shape, refuse_faults
from lorimer.model.loading.tensor_files import map_tensors, read_header
from lorimer.model.tokenizer import check_vocabulary, load_model_config, load_tokenizer

# Early versions of transformers stored these constants of attention beside the weights.
_OLD_MASKS = re.compile(r"\.(attn|attention)\.(masked_)?bias$")


class ModelLayout:
    """Making one refuses a folder that is not whole. Make it outside ZeRO-3's loading.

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
            self._whole = (
                build_empty_model(self.config, AutoModelForImageTextToText) if is_part else self.skeleton
            )
            # Only its quantiser knows which tensors a quantised model should have.
            if not self._quantisation:
                self._check_whole(is_part)

    @property
    def _quantisation(self) -> str | None:
        settings = getattr(self.config, "quantization_config", None)
        return settings.get("quant_method", "unknown") if settings else None

    @property
    def architecture(self) -> str:
        """The name of the class that config.json describes."""
        return type(self._whole).__name__

    @property
    def shapes_in_memory(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    def _check_causal(self) -> None:
        """transformers would open one like RoBERTa, and let each token see the tokens after it."""
        for name in self.config.architectures or []:
            if name.endswith("ForMaskedLM"):
                raise InputError(f"{self.folder} holds a {name}, which is not a causal language model")

    def _check_whole(self, is_part: bool) -> None:
        tied = [names for names in _names_by_tensor(self.skeleton) if len(names) > 1]
        self.skeleton, report = self._rehearse(self.skeleton)
        unexpected = report["unexpected_keys"]
        if is_part and unexpected:  # they may belong to another part
            unexpected = self._rehearse(self._whole)[1]["unexpected_keys"]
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
        """transformers would take a quantised model's integers for the weights themselves."""
        for name, tensor in self.convert_to_stored(self.skeleton.state_dict()).items():
            dtype = self.stored[name].dtype
            if tensor.is_floating_point() and not dtype.is_floating_point:
                raise InputError(
                    f"{self.folder} stores {name} as {dtype}, but its config.json has no quantization_config"
                )

    def _check_shards_agree(self) -> None:
        """Of a tensor that two shards hold, each library takes whichever it reads last."""
        counts = Counter(name for header in self._headers.values() for name in header)
        for name, count in counts.items():
            if count > 1 and self._copies_differ([name]):
                raise InputError(f"two shards in {self.folder} hold different values of {name}")

    def _check_tied(self, names: list[str]) -> None:
        """Given two different tensors for a tied weight, transformers uses both, and vLLM only one."""
        if len(names) > 1 and self._copies_differ(names):
            raise InputError(
                f"{self.folder} holds different values for {' and '.join(names)}, which its config.json "
                "ties together. If both are right, set tie_word_embeddings to false there"
            )

    def _copies_differ(self, names: list[str]) -> bool:
        first, *others = (tensor for _, tensor in self._mapped(set(names)))
        return not all(torch.equal(first.to(other.dtype), other) for other in others)

    def _mapped(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        for file, header in self._headers.items():
            own = sorted(names.intersection(header))
            if own:
                yield from map_tensors(file, own).items()

    def _rehearse(self, empty: PreTrainedModel) -> tuple[PreTrainedModel, dict[str, Any]]:
        try:
            with _without_warnings():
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
        """Refuses a model whose trained weights could not be written in this layout."""
        if self._quantisation:
            raise InputError(
                f"{self.folder} is quantised ({self._quantisation}), so it can be scored and served but not "
                "trained. Give a copy of it in bfloat16"
            )
        groups = _names_by_tensor(self.skeleton)
        untied = {name: one for own in groups if len(own) == 1 for name, one in own.items()}
        lost = [name for name in self._reverted(untied) if not self._stored_name(name)]
        for tied in groups:
            if len(tied) > 1 and not self.convert_to_stored(tied):
                lost.extend(tied)
        problem = f"transformers cannot write {self.folder} back under its own names, so it cannot be trained"
        refuse_faults(problem, lost)

    def convert_to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives some of the model's tensors as the folder has them: renamed, and with fused experts apart.

        Of the names of a tied weight, only those that the folder has are kept.
        """
        named = ((self._stored_name(name), tensor) for name, tensor in self._reverted(tensors).items())
        return {name: tensor for name, tensor in named if name}

    def _reverted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reverted: dict[str, Tensor] = revert_weight_conversion(self.skeleton, dict(tensors))
        return reverted

    def _stored_name(self, name: str) -> str | None:
        """transformers adds or drops the base model's prefix as it loads, and does not undo that."""
        prefix = f"{self.skeleton.base_model_prefix}."
        return next(
            (one for one in (name, name.removeprefix(prefix), prefix + name) if one in self.stored), None
        )

    @cached_property
    def loaded_names(self) -> list[str]:
        """The names in the folder of the tensors that the model holds."""
        return list(self.convert_to_stored(self.skeleton.state_dict()))

    def map_unloaded(self) -> dict[str, Tensor]:
        """Gives the tensors that the model does not hold, such as a vision tower.

        They are mapped from their files, so they take no memory until they are read, and outlive the folder.
        """
        if self._quantisation:
            return {}
        return dict(self._mapped(self.stored.keys() - self.loaded_names))

    def name_in_whole(self, name: str) -> str:
        """Gives a decoder module's name in the class that config.json describes, which vLLM goes by."""
        own, whole = self._decoder_paths
        return whole + name.removeprefix(own) if name.startswith(own) else name

    @cached_property
    def _decoder_paths(self) -> tuple[str, str]:
        if self._whole.config_class is self.skeleton.config_class:
            return "", ""
        return _decoder_path(self.skeleton), _decoder_path(self._whole)


@contextmanager
def explain_load_errors(folder: Path) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except LorimerError:
        raise
    except Exception as error:  # each file format raises errors of its own
        raise InputError(f"{folder} does not load as a causal language model: {first_line(error)}") from error


@contextmanager
def _without_warnings() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _names_by_tensor(model: PreTrainedModel) -> list[dict[str, Tensor]]:
    """Groups the model's state by tensor. A tied weight is a group with several names."""
    groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups[id(tensor)][name] = tensor
    return list(groups.values())


def _decoder_path(model: PreTrainedModel) -> str:
    embeddings = model.get_input_embeddings()
    name: str = next(name for name, module in model.named_modules() if module is embeddings)
    return name.rpartition(".")[0] + "."


def inspect_model_folder(folder: Path) -> ModelLayout:
    """Refuses a folder whose tensors or tokenizer do not match its config."""
    layout = ModelLayout(folder)
    with explain_load_errors(folder):
        check_vocabulary(load_tokenizer(folder), layout.config)
    return layout

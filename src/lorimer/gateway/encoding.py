"""Text to token ids, by the quickest way that gives what the tokenizer's `encode` gives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def encoder_of(tokenizer: "PreTrainedTokenizerBase") -> Callable[[str], list[int]]:
    def plain(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def without_offsets(text: str) -> list[int]:
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    probe = f" Some\n\ntext, é 12 {tokenizer.eos_token} more"
    # `plain` goes first: it also turns off any truncation that the backend was saved with.
    if hasattr(backend, "encode_batch_fast") and plain(probe) == without_offsets(probe):
        return without_offsets
    return plain

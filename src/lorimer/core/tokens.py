"""This module defines the part of a batch that training reads: rewards and tokens, without any text.

A `Batch` fits these protocols with its lists. A stored batch fits them with numpy arrays, which take a ninth
of the memory. Code that takes them must therefore work with both.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from lorimer.core.images import Image, ImagePlace

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class CallTokens(Protocol):
    """CallTokens are the fields of a `ModelCall`, except its routing."""

    @property
    def parent(self) -> int | None: ...

    @property
    def added_token_ids(self) -> "Sequence[int] | NDArray[np.int32]": ...

    @property
    def completion_token_ids(self) -> "Sequence[int] | NDArray[np.int32]": ...

    @property
    def logprobs(self) -> "Sequence[float] | NDArray[np.float64]": ...

    @property
    def versions(self) -> "Sequence[int] | NDArray[np.int32]": ...

    @property
    def truncated(self) -> bool | None: ...

    @property
    def images(self) -> Sequence[ImagePlace]: ...


class EpisodeTokens(Protocol):
    """EpisodeTokens are an episode's reward and model calls."""

    @property
    def reward(self) -> float: ...

    @property
    def calls(self) -> Sequence[CallTokens]: ...

    def read_routing(self) -> list[bytes]:
        """Return each call's `ModelCall.routing`. It is large, so a stored episode does not keep it."""

    def read_image(self, name: str) -> Image:
        """Return an image that one of the calls has placed."""


class BatchTokens(Protocol):
    """BatchTokens are a batch's episodes, in their groups."""

    @property
    def groups(self) -> Sequence[Sequence[EpisodeTokens]]: ...

"""Masking secrets in exported episodes. The first release stored episodes without masking them."""

from collections.abc import Mapping
from typing import Any

from lorimer.core.records import Episode
from lorimer.core.redaction import mask_secrets


def without_secrets(episode: Episode, secrets: Mapping[str, str]) -> Episode:
    """An episode that holds a secret also loses its token ids, from which the secret could be decoded."""
    texts = episode.model_dump(include={"transcript", "evidence"})
    masked = _masked(texts, secrets)
    if masked == texts:
        return episode
    return Episode.model_validate(episode.model_dump() | masked | {"calls": []})


def _masked(value: Any, secrets: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(inner, secrets) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, secrets) for inner in value]
    return mask_secrets(value, secrets) if isinstance(value, str) else value

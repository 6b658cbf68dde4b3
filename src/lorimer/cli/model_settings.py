"""For commands that take --set and no config file."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorimer.config.loading import build_config, flatten_settings, overrides_alone
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.model.loading.source import locate_model

_REPLY_TOKENS = 4096


def settings_for(
    command: str, arguments: Namespace, sections: Sequence[str], defaults: dict[str, Any]
) -> Config:
    for override in arguments.set:
        if (section := override.partition("=")[0].partition(".")[0].strip()) not in sections:
            hint = (
                "; --attempts sets a task's episodes" if (command, section) == ("eval", "evaluation") else ""
            )
            raise InputError(
                f"--set {override}: {command} takes only settings under {', '.join(sections)}{hint}"
            )
    return build_config(
        {"model": getattr(arguments, "model", None) or "none", **defaults}, command, arguments.set
    ).config


def roomy_limits(arguments: Namespace, widest: int) -> dict[str, int]:
    """A run's defaults suit training on a laptop. These are rarely met, and follow from any that are set."""
    given = flatten_settings(overrides_alone(arguments.set))
    sizes = {name: value for name, value in given.items() if type(value) is int and value > 1}
    context = sizes.get("episode.context_tokens") or sizes.get("episode.cache_tokens") or widest
    return {
        "context_tokens": context,
        "cache_tokens": max(context, widest),
        "reply_tokens": min(_REPLY_TOKENS, context - 1),
    }


def located(model: str, weights: bool = True) -> Path:
    try:
        return locate_model(model, weights=weights)
    except InputError as error:
        raise InputError(f"--model: {error}") from error

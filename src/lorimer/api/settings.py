"""This module builds a config for work that takes overrides, but no config file."""

from collections.abc import Mapping, Sequence
from typing import Any

from lorimer.api.argument_names import ArgumentNames
from lorimer.config.loading import build_config, flatten_settings, parse_overrides
from lorimer.config.whole import Config
from lorimer.core.errors import InputError

_MAX_REPLY_TOKENS = 4096


def build_settings(
    overrides: Sequence[str],
    names: ArgumentNames,
    sections: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    model: str | None = None,
    source: str | None = None,
) -> Config:
    """Apply `KEY=VALUE` overrides to defaults. Refuse keys outside `sections`, which would do nothing.

    `source` names the file that the defaults came from, if they did.
    """
    for override in overrides:
        key = override.partition("=")[0]
        section = key.partition(".")[0].strip()
        if section in sections:
            continue
        problem = (
            f"{names.settings} {override}: {names.command} takes only settings under {', '.join(sections)}"
        )
        if section == "evaluation" and names.attempts:
            problem += f"; {names.attempts} sets a task's episodes"
        raise InputError(problem)

    values = {"model": model or "none", **(defaults or {})}  # Every config must name a model.
    return build_config(values, source or names.command, overrides, names.settings).config


def sets_context(overrides: Sequence[str], names: ArgumentNames) -> bool:
    """Return whether the user has chosen the context, which is then never lowered."""
    return "episode.context_tokens" in flatten_settings(parse_overrides(overrides, names.settings))


def choose_generous_limits(
    overrides: Sequence[str], names: ArgumentNames, max_context: int
) -> dict[str, int]:
    """Return default token limits that an episode will rarely reach, consistent with any that are overridden.

    A run's own defaults are much lower, because they suit training on a laptop.
    """
    given = flatten_settings(parse_overrides(overrides, names.settings))
    # An invalid size is ignored here, so that validating the config reports it under its own key.
    sizes = {key: value for key, value in given.items() if type(value) is int and value > 1}
    context = sizes.get("episode.context_tokens") or sizes.get("episode.cache_tokens") or max_context
    return {
        "context_tokens": context,
        "cache_tokens": max(context, max_context),
        "reply_tokens": min(_MAX_REPLY_TOKENS, context - 1),
    }

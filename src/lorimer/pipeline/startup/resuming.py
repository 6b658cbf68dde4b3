"""This module tells whether a command asks for the stored run, and with which settings that run resumes.

A run is compared by what its user gave. Our defaults and built-in recipes move on with each release,
and a run keeps those that it began with.
"""

import hashlib
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from lorimer.config.loading import flatten_settings
from lorimer.config.whole import Config
from lorimer.core import input_limits
from lorimer.core.text import decode_strictly, parse_toml
from lorimer.core.wording import format_list
from lorimer.harness.harness_set import HarnessSet
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.moved_secrets import replace_moved_secrets
from lorimer.harness.recipes.python_agent import is_python_agent
from lorimer.harness.recipes.recipe_file import list_recipe_files
from lorimer.pipeline.task_pool.changed_tasks import describe_changed_tasks
from lorimer.runs.continuation.starting_point import may_name_same_run
from lorimer.runs.fixed_settings import BY_FINGERPRINT, MAY_CHANGE, select_fixed_settings
from lorimer.runs.outputs import RunFile
from lorimer.runs.run import Run
from lorimer.store.ledger import MANIFEST
from lorimer.store.locations import read_file

# What release 0.1.0 did if these were not set. Whenever a default in MAY_CHANGE moves, add the old one.
_RELEASED_DEFAULTS = {"train.micro_batch_tokens": 1024, "episode.fenced_fallback": True}


def list_given_keys(config: Config) -> list[str]:
    """Return the dotted keys that the user has set, in a file or with --set."""
    return sorted(flatten_settings(config.model_dump(exclude_unset=True)))


def fingerprint_recipes(config: Config) -> dict[str, str]:
    """Return a hash of each recipe file and the files that go with it, without any recipe that it extends."""
    fingerprints = {}
    for spec in _list_recipe_specs(config):
        digest = hashlib.sha256(json.dumps(_read_recipe_file(spec), sort_keys=True, default=str).encode())
        for name in list_recipe_files(spec.source, spec.profile):
            digest.update(read_file(posixpath.join(posixpath.dirname(spec.source), name)))
        fingerprints[spec.name] = digest.hexdigest()
    return fingerprints


def merge_settings(stored: RunFile, new: RunFile) -> dict[str, Any]:
    """Return the new config's values, with the stored value of each key that its user has never set."""
    values = new.config.model_dump()
    for key, value in flatten_settings(stored.config.model_dump()).items():
        if not _was_given(key, stored, new):
            *sections, name = key.split(".")
            table = values
            for section in sections:
                table = table[section]
            table[name] = value
    return values


def merge_harnesses(stored: RunFile, new: RunFile) -> HarnessSet:
    """Return the stored harnesses, without any secret that their user has since moved out of a recipe."""
    recipes = {
        name: replace_moved_secrets(recipe, new.harnesses.recipes.get(name, recipe))
        for name, recipe in stored.harnesses.recipes.items()
    }
    return stored.harnesses.model_copy(update={"recipes": recipes})


def list_differences(stored_run: Run, new: RunFile, as_typed: Config) -> list[str]:
    """Say how the run that is asked for differs from the stored one. `as_typed` has the recipes' paths."""
    stored = stored_run.file
    requested = select_fixed_settings(new.config)
    source = new.config.continue_from
    is_renamed = source != stored.config.continue_from
    if stored.start and source and is_renamed and may_name_same_run(stored.start, source):
        requested["continue_from"] = stored.config.continue_from
    differences = [
        f"its {key} is {value}, not {requested[key]}"
        for key, value in select_fixed_settings(stored.config).items()
        if value != requested[key] and _was_given(key, stored, new)
    ]
    # A function that failed on every episode may be mended in place, since nothing has its scores.
    if stored.reward_fingerprint != new.reward_fingerprint and stored_run.has_scored_episodes():
        function = stored_run.reward_config.function
        differences.append(f"its reward function is {function}" if function else "it has no reward function")

    left_out = [name for name in stored.own_parts if name not in new.own_parts]
    if left_out:
        differences.append(f"it needs your own {format_list(left_out)}, which lorimer.run was given")
    if stored.goal != new.goal:
        differences.append(f"it is to {stored.goal}")
    if stored.model_fingerprint != new.model_fingerprint:
        differences.append(f"it started from other weights, those of {stored.config.model}")
    if stored.tasks_fingerprint != new.tasks_fingerprint:
        changes = describe_changed_tasks(stored_run, as_typed)
        differences.append(f"it has other tasks, taken from {stored.config.tasks}{changes}")

    if stored.harnesses.space != new.harnesses.space:
        differences.append("it has other levels in harness.space")
    for spec in _list_recipe_specs(as_typed):
        if not _is_same_recipe(spec, stored, new):
            kind = "agent" if is_python_agent(spec.source) else "recipe"
            differences.append(f"its {kind} {spec.name} was different")
    if _was_given("rounds", stored, new):
        differences += _list_reasons_against_rounds(stored_run, new.config.rounds)
    return differences


def _was_given(key: str, stored: RunFile, new: RunFile) -> bool:
    """Tell whether the user has set this key, either when the run began or now."""
    return _is_given_in(stored, key) or _is_given_in(new, key)


def _is_given_in(file: RunFile, key: str) -> bool:
    if key.startswith(BY_FINGERPRINT):
        return True
    if file.given is None:
        # The first release kept no list. Leaving out a key that may change brings back its default there too.
        if key in _RELEASED_DEFAULTS:
            return bool(flatten_settings(file.config.model_dump())[key] != _RELEASED_DEFAULTS[key])
        return key.startswith(MAY_CHANGE)
    return key in file.given


def _list_reasons_against_rounds(stored_run: Run, rounds: int) -> list[str]:
    """Say why the stored run cannot have this number of rounds, if it cannot."""
    reasons = []
    if stored_run.store.names(f"round-{rounds + 1}"):
        reasons.append(f"it has gone beyond round {rounds}")
    if rounds == stored_run.config.rounds:
        return reasons
    if stored_run.config.curriculum.method == "easy-to-hard":
        reasons.append(f"its easy-to-hard schedule is laid out for {stored_run.config.rounds} rounds")
    is_published = stored_run.store.exists(stored_run.graph.publish / MANIFEST)
    if stored_run.cutoff or (stored_run.config.series and is_published):
        reasons.append("it has ended for good, so it takes no more rounds; a new run can go on from it")
    return reasons


def _list_recipe_specs(config: Config) -> list[HarnessSpec]:
    return [spec for spec in map(HarnessSpec.parse, config.harness.named) if spec.is_file]


def _read_recipe_file(spec: HarnessSpec) -> dict[str, Any]:
    """Return a recipe file's own values, without those of any recipe that it extends."""
    text = decode_strictly(read_file(spec.source, input_limits.SETTINGS_BYTES), spec.source)
    return {"source": text} if is_python_agent(spec.source) else parse_toml(text, spec.source)


def _is_same_recipe(spec: HarnessSpec, stored: RunFile, new: RunFile) -> bool:
    if spec.name not in stored.harnesses.recipes:
        return True  # the list of harnesses differs, which is reported already

    before = merge_harnesses(stored, new).recipes[spec.name].portable().model_dump()
    now = new.harnesses.recipes[spec.name].portable().model_dump()
    if before == now:
        return True
    if spec.name in stored.recipe_fingerprints:
        return stored.recipe_fingerprints[spec.name] == new.recipe_fingerprints[spec.name]

    # The first release kept no fingerprint, so what the file sets must be as it is in the stored recipe.
    written = _read_recipe_file(spec)
    layers = [written, written.get("profiles", {}).get(spec.profile, {})]
    return all(
        _agree_on(layer, before, now) and _agree_on(layer.get("copy", {}), before["files"], now["files"])
        for layer in layers
    )


def _agree_on(written: Mapping[str, Any], before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Tell whether two recipes are the same in all that a user's file sets."""
    for key, value in written.items():
        if isinstance(value, dict):
            agree = _agree_on(value, before.get(key, {}), now.get(key, {}))
        elif key in ("conda", "npm", "pip") and isinstance(value, list):
            agree = set(value) <= set(before[key])  # these add to the packages of a recipe that is extended
        else:
            agree = before.get(key) == now.get(key)
        if not agree:
            return False
    return True

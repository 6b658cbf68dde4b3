"""This module says which settings differ between a run and the run that it continues from."""

import json
from collections.abc import Iterable

from lorimer.config.loading import flatten_settings
from lorimer.core.records import Record
from lorimer.core.redaction import redact_settings
from lorimer.runs.fixed_settings import BY_FINGERPRINT, MAY_CHANGE
from lorimer.runs.outputs import RunFile

# These name the same things in both runs, or say only where a run works and reports.
_NOT_COMPARED = ("continue_from", "model", "cluster.", "tracking.", "retention.", "webhook.")
# The files of each of these keys are in the fingerprint of another.
_FINGERPRINTED_WITH = {"rows.shared_files": "tasks", "reward.files": "reward.function"}
# These decide how hard a task is for a model, or what its episodes score.
_BEARING_ON_PASS_RATES = ("reward.", "episode.", "harness.", "sandbox.")


class SettingChange(Record):
    """A SettingChange has a key's value in the earlier run and in the later one, as text for a reader."""

    key: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.key} from {self.before} to {self.after}"


def list_setting_changes(earlier: RunFile, later: RunFile) -> list[SettingChange]:
    """Return the settings that differ. A file that was edited counts as a change of the key that names it."""
    if earlier.context_tokens is None:  # release 0.1.0 stored only the context that was asked for
        later = later.model_copy(update={"context_tokens": None})
    before = _describe_settings(earlier)
    after = _describe_settings(later)
    contents_before = _fingerprint_files(earlier)
    contents_after = _fingerprint_files(later)

    changes = []
    for key in after:
        content_key = _FINGERPRINTED_WITH.get(key, key)
        is_edited = contents_before.get(content_key) != contents_after.get(content_key)
        is_only_moved = key in BY_FINGERPRINT and not is_edited
        if before[key] != after[key] and not is_only_moved:
            changes.append(SettingChange(key=key, before=before[key], after=after[key]))
        elif is_edited and key == content_key:
            changes.append(SettingChange(key=key, before=before[key], after="an edited version"))
    return changes


def affect_pass_rates(changes: Iterable[SettingChange]) -> bool:
    """Tell whether these changes could give the same model another pass rate on the same task."""
    keys = (change.key for change in changes)
    return any(key.startswith(_BEARING_ON_PASS_RATES) and not key.startswith(MAY_CHANGE) for key in keys)


def _describe_settings(file: RunFile) -> dict[str, str]:
    settings = redact_settings(flatten_settings(file.effective_config.model_dump(mode="json")))
    return {key: _format_value(value) for key, value in settings.items() if not key.startswith(_NOT_COMPARED)}


def _format_value(value: object) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fingerprint_files(file: RunFile) -> dict[str, object]:
    """Return something that stands for the contents of the user's files, by the key that names them."""
    fingerprints = file.recipe_fingerprints
    return {
        "tasks": file.tasks_fingerprint,
        "reward.function": file.reward_fingerprint,
        "harness.space": file.harnesses.space,
        "harness.train": [fingerprints[name] for name in file.harnesses.train if name in fingerprints],
    }

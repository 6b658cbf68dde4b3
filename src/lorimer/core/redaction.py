"""This module keeps secrets out of runs. A setting that holds one is refused, and other text is masked.

A secret is the value of an environment variable that was registered as one, or whose name looks like one's.
In settings, messages and evidence, anything that `lorimer.core.credentials` recognises is a secret too.
"""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from lorimer.core.credentials import detect_credential, hide_credentials
from lorimer.core.errors import InputError

_SECRET_NAME = re.compile(
    r"(KEY(S|_BASE)?|TOKEN|SECRET|PASSW(OR)?D|_PASS|_PWD|_PAT|CREDENTIALS?|COOKIE|WEBHOOK)(_?\d+)?$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/?#\s]+)@")
# These are vLLM's flags that take a key.
_KEY_FLAG = re.compile(r"--(hf[-_]token|api[-_]key)(=| (?!--))\S+")
# In a setting, even a plain word is a secret if JSON labels it as one.
_JSON_SECRET = re.compile(
    r'("\w*(?:password|secret|api_key|access_key|hf_token)"\s*:\s*")[^"$]+', re.IGNORECASE
)
# A short value may be part of an ordinary word, so it is masked only where it is a whole word.
_MIN_SUBSTRING_LENGTH = 8
_MIN_WORD_LENGTH = 4
# This many characters in a row do not match a key by chance. Any such piece holds a whole aligned block.
_MIN_PIECE_LENGTH = 16
_BLOCK_LENGTH = _MIN_PIECE_LENGTH // 2
_registered_secrets: set[str] = set()


def register_secret(name: str) -> None:
    """Treat this variable as a secret, although its name does not show that it is one."""
    _registered_secrets.add(name)


def read_secret_variables(names: Iterable[str], wanted_by: str) -> dict[str, str]:
    """Return the values of these variables, which are treated as secrets from now on."""
    values = {name: os.environ.get(name, "") for name in names}
    missing = [name for name, value in values.items() if not value]
    if missing:
        raise InputError(
            f"{wanted_by} needs the variable {missing[0]}; "
            "on a cluster, make it a key of one of cluster.secrets"
        )
    _registered_secrets.update(values)
    return values


def collect_secrets() -> dict[str, str]:
    """Return the environment variables that are secrets."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _registered_secrets or (_SECRET_NAME.search(name) and len(value) >= _MIN_SUBSTRING_LENGTH)
    }


def collect_episode_secrets() -> dict[str, str]:
    """Return the secrets to mask in exported episodes.

    A value that is a plain word, such as "password", is left out unless the run names its variable, because
    episodes use such words innocently.
    """
    return {
        name: value
        for name, value in collect_secrets().items()
        if name in _registered_secrets or not value.isalpha() or len(value) >= _MIN_PIECE_LENGTH
    }


def redact(text: str) -> str:
    """Mask every secret, for text that is stored or shown. Errors often quote what a library was given."""
    return hide_credentials(mask_secrets(text, collect_secrets()))


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the values of a flat table of settings. Runs of the first release could store keys among them."""

    def redact_value(key: str, value: Any) -> Any:
        if detect_secret_in_setting(value):
            text = _KEY_FLAG.sub(r"--\1\2[hidden]", redact(flatten_setting(value)))
            return _JSON_SECRET.sub(r"\1[hidden]", text)
        is_labelled_as_a_key = detect_secret(flatten_setting({key: value}))
        return "[hidden]" if is_labelled_as_a_key else value

    return {key: redact_value(key, value) for key, value in settings.items()}


def detect_secret_in_setting(value: Any) -> str | None:
    """Name the kind of secret a setting's value holds, without quoting it. Return None if it holds none."""
    text = flatten_setting(value)
    flag = _KEY_FLAG.search(text)
    if flag:
        return f"the value of --{flag[1]}"
    return "a password or key in JSON" if _JSON_SECRET.search(text) else detect_secret(text)


def detect_secret(text: str) -> str | None:
    """Name the kind of secret the text holds, without quoting it. Return None if it holds none."""
    for name, value in collect_secrets().items():
        # A short password may also be the name of a bucket, and a key's variable may hold a path.
        if _is_secret_in_pieces(value) and value.strip() in text:
            return f"the value of {name}"
    return detect_credential(text)


def explain_secret_refusal(kind: str, remedy: str) -> str:
    """Return the message that refuses a setting because it holds this kind of secret."""
    return f"it holds {kind}, which would be stored with the run; {remedy}"


def flatten_setting(value: Any) -> str:
    """Return a setting as text. Tables become NAME=VALUE, since a name like API_KEY shows a secret."""
    if isinstance(value, Mapping):
        return " ".join(f"{name}={flatten_setting(inner)}" for name, inner in value.items())
    return " ".join(map(flatten_setting, value)) if isinstance(value, list | tuple) else str(value)


def mask_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Replace the value of each of these variables with its name, also where it is cut or encoded.

    Unlike `redact`, it changes nothing else, so a model can read the result. A task's own files may hold
    made-up passwords that the model needs.
    """
    # One secret may hold another, and must be found before that one is masked.
    for name, value in sorted(secrets.items(), key=lambda secret: -len(secret[1])):
        text = _mask_secret(text, name, value.strip())
    return text


def _mask_secret(text: str, name: str, value: str) -> str:
    label = f"[{name}]"
    if len(value) < _MIN_SUBSTRING_LENGTH:
        is_a_password = _SECRET_NAME.search(name) and len(value) >= _MIN_WORD_LENGTH
        return re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", label, text) if is_a_password else text

    for encoding in _list_encodings(value):
        text = text.replace(encoding, label)
    if _is_secret_in_pieces(value):
        for encoding in _list_encodings(value):
            text = _mask_pieces(text, encoding, label)

    password = _URL_PASSWORD.search(value)
    return _mask_secret(text, name, password[1]) if password else text


def _is_secret_in_pieces(value: str) -> bool:
    """Tell whether a piece of this value is secret too. Pieces of a URL or a path occur in ordinary text."""
    return len(value.strip()) >= _MIN_PIECE_LENGTH and "://" not in value and not value.startswith(("/", "~"))


@lru_cache
def _list_encodings(value: str) -> tuple[str, ...]:
    """Return the value as it is, and as it stands in JSON, in a URL and in base64."""
    data = os.fsencode(value)
    return tuple(dict.fromkeys([value, json.dumps(value)[1:-1], quote(data, safe=""), *_encode_base64(data)]))


def _encode_base64(data: bytes) -> Iterator[str]:
    """Yield the data in base64 at each possible alignment. Base64 encodes three bytes at a time."""
    for bytes_before in range(3):
        encoded = base64.b64encode(bytes(bytes_before) + data).decode()
        # A letter stands for six bits. Those at the two ends also depend on the neighbouring bytes.
        first_letter = -(-8 * bytes_before // 6)
        yield encoded[first_letter : 8 * (bytes_before + len(data)) // 6]


def _mask_pieces(text: str, secret: str, label: str) -> str:
    """Mask each long piece of a secret. Output gets cut short, and a key of many lines gets line numbers."""
    kept: list[str] = []
    masked_up_to = 0
    for start, stop in sorted(_find_long_pieces(text, secret)):
        if start >= masked_up_to:
            kept.append(text[masked_up_to:start])
        masked_up_to = max(stop, masked_up_to)
    return label.join([*kept, text[masked_up_to:]])


def _find_long_pieces(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each long piece of the secret in the text. The pieces may overlap."""
    for offset in range(0, len(secret) - _BLOCK_LENGTH + 1, _BLOCK_LENGTH):
        block = secret[offset : offset + _BLOCK_LENGTH]
        position = text.find(block)
        while position >= 0:
            text_before = text[max(position - offset, 0) : position]
            start = position - _count_common_prefix(text_before[::-1], secret[:offset][::-1])
            stop = position + _count_common_prefix(text[position : position + len(secret)], secret[offset:])
            if stop - start >= _MIN_PIECE_LENGTH:
                yield start, stop
            position = text.find(block, position + 1)


def _count_common_prefix(first: str, second: str) -> int:
    for index, (first_char, second_char) in enumerate(zip(first, second, strict=False)):
        if first_char != second_char:
            return index
    return min(len(first), len(second))

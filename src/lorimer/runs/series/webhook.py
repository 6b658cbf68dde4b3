"""Telling someone who is not watching. The address is a secret, so it comes from a variable."""

import os
import time
from typing import Any, Literal

import requests

from lorimer.config.series import WebhookConfig
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.redaction import keep_secret, redact
from lorimer.runs.series.state import Kind

_PAUSES = (0, 2, 10)
_ANSWER_SECONDS = 10


def check_address(url: str, variable: str) -> None:
    if url and not url.startswith(("http://", "https://")):
        raise InputError(f"{variable} should be like https://host/path")


def notify(
    config: Config | None,
    event: Kind | Literal["limit", "untracked"],
    run: str,
    text: str,
    progress: Progress,
) -> None:
    """`text` is the field that Slack and Mattermost show. A failure is only a warning."""
    keep_secret(variable := (config.webhook if config else WebhookConfig()).url_env)
    if not (url := os.environ.get(variable, "").strip()):
        return
    words = redact(f"Lorimer, {run}: {event.replace('-', ' ')}: {text}")
    body: dict[str, Any] = {"format": 1, "event": event, "run": run, "series": config and config.series}
    body["text"] = (
        words.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    )  # or it could ping a channel
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            status = requests.post(url, json=body, timeout=_ANSWER_SECONDS, allow_redirects=False).status_code
        except requests.RequestException as error:
            problem = f"did not answer ({type(error).__name__})"  # its words would hold the address
            continue
        if status < 300:
            return
        problem = f"answered {status}"
        if status < 500 and status != 429:
            break
    progress.warn(f"the webhook in {variable} {problem}")

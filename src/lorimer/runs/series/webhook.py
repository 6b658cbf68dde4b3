"""This module posts a run's events to a webhook. The URL is a secret, so it comes from a variable."""

import html
import os
from typing import Any, Literal

import requests
import tenacity

from lorimer.config.series import WebhookConfig
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.redaction import redact, register_secret
from lorimer.runs.series.state import EventKind

_MAX_ATTEMPTS = 3
_BACKOFF = tenacity.wait_exponential(multiplier=2, exp_base=5)  # 2 s, then 10 s
_TIMEOUT_SECONDS = 10


def check_webhook_url(url: str, variable: str) -> None:
    if url and not url.startswith(("http://", "https://")):
        raise InputError(f"{variable} should be like https://host/path")


def notify(
    config: Config | None,
    event: EventKind | Literal["limit", "untracked"],
    run: str,
    text: str,
    progress: Progress,
) -> None:
    """Post an event, if a webhook is set. A failure is only a warning."""
    variable = config.webhook.url_env if config else WebhookConfig().url_env
    register_secret(variable)
    url = os.environ.get(variable, "").strip()
    if not url:
        return

    message = redact(f"Lorimer, {run}: {event.replace('-', ' ')}: {text}")
    body = {
        "format": 1,
        "event": event,
        "run": run,
        "series": config.series if config else None,
        # Slack and Mattermost show this field. Unescaped, <!channel> in it would notify everyone.
        "text": html.escape(message, quote=False),
    }
    try:
        status = _post_with_retries(url, body)
    except requests.RequestException as error:
        # The error's own message would hold the secret address.
        progress.warn(f"the webhook in {variable} did not answer ({type(error).__name__})")
        return
    if status >= 300:
        progress.warn(f"the webhook in {variable} answered {status}")


def _post_with_retries(url: str, body: dict[str, Any]) -> int:
    """Post the body, and return the HTTP status of the last attempt."""

    def post() -> int:
        return requests.post(url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False).status_code

    is_unreachable = tenacity.retry_if_exception_type(requests.RequestException)
    is_overloaded = tenacity.retry_if_result(lambda status: status >= 500 or status == 429)
    retrying = tenacity.Retrying(
        retry=is_unreachable | is_overloaded,
        wait=_BACKOFF,
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    return retrying(post)

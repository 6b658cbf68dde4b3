"""The secrets that a run's settings name."""

import os

from lorimer.config.series import WebhookConfig
from lorimer.config.whole import Config
from lorimer.core.redaction import read_secret_variables
from lorimer.harness.harness_set import HarnessSet
from lorimer.runs.series.webhook import check_webhook_url


def list_required_secrets(config: Config, roster: HarnessSet) -> dict[str, list[str]]:
    """Variables, by what wants them."""
    endpoints = {"warm_start.teacher": config.warm_start.teacher, "writer": config.writer}
    return {
        "sandbox.verifier_secrets": config.sandbox.verifier_secrets,
        "sandbox.host_variables": config.sandbox.host_variables,
        "webhook.url_env": [config.webhook.url_env]
        if config.webhook.url_env != WebhookConfig().url_env
        else [],
        **{key: [one.api_key_env] for key, one in endpoints.items() if one.api_key_env},
        **{name: recipe.secrets for name, recipe in roster.recipes.items()},
    }


def check_secrets(config: Config, roster: HarnessSet) -> None:
    for wanted_by, names in list_required_secrets(config, roster).items():
        if wanted_by not in ("warm_start.teacher", "writer"):  # a resumed run may be past them
            read_secret_variables(names, wanted_by)
    check_webhook_url(os.environ.get(config.webhook.url_env, "").strip(), config.webhook.url_env)

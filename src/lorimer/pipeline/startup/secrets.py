"""This module lists and checks the secrets that a run's settings name."""

import os

from lorimer.config.series import WebhookConfig
from lorimer.config.whole import Config
from lorimer.core.redaction import read_secret_variables
from lorimer.harness.harness_set import HarnessSet
from lorimer.runs.series.webhook import check_webhook_url


def list_required_secrets(config: Config, harnesses: HarnessSet) -> dict[str, list[str]]:
    """Return the environment variables that the run needs, by the setting or recipe that names them."""
    # The default webhook variable is optional. One that the user has named is not.
    has_own_webhook = config.webhook.url_env != WebhookConfig().url_env
    required = {
        "sandbox.verifier_secrets": config.sandbox.verifier_secrets,
        "sandbox.host_variables": config.sandbox.host_variables,
        "webhook.url_env": [config.webhook.url_env] if has_own_webhook else [],
    }
    if config.warm_start.teacher.api_key_env:
        required["warm_start.teacher"] = [config.warm_start.teacher.api_key_env]
    if config.writer.api_key_env:
        required["writer"] = [config.writer.api_key_env]
    if config.reward.judge.api_key_env:
        required["reward.judge"] = [config.reward.judge.api_key_env]
    return required | {name: recipe.secrets for name, recipe in harnesses.recipes.items()}


def check_secrets(config: Config, harnesses: HarnessSet) -> None:
    """Refuse a run whose secrets are not set, or whose webhook's URL is not valid."""
    for needed_by, names in list_required_secrets(config, harnesses).items():
        if needed_by not in ("warm_start.teacher", "writer"):  # a resumed run may no longer need these
            read_secret_variables(names, needed_by)
    check_webhook_url(os.environ.get(config.webhook.url_env, "").strip(), config.webhook.url_env)

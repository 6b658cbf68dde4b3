"""This module defines the two kinds of model that can be evaluated: one with a tokenizer, and a chat API."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import ValidationError

from lorimer.api.argument_names import PYTHON_NAMES, ArgumentNames
from lorimer.api.references import ModelFiles, resolve_model
from lorimer.api.settings import choose_generous_limits
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.gateway.conversation import Message, Request, Tool, make_text_schema
from lorimer.gateway.external import ExternalModel, is_context_overflow
from lorimer.gateway.settings import EndpointConfig, EpisodeConfig
from lorimer.inference.engine import Engine
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.loading.source import fingerprint
from lorimer.pipeline.publishing.model_card import ModelCard

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import ExternalSampler
    from lorimer.rollout.samplers import Sampler

_ENDPOINT_CONTEXT_TOKENS = 131072
_ENDPOINT_CONCURRENCY = 8
_TOKENIZER_FILES = ("chat_template.jinja", "tokenizer_config.json", "tokenizer.json")


class EvaluatedModel(Protocol):
    """An evaluated model describes itself before it is loaded, so that a mistake is refused quickly."""

    @property
    def name(self) -> str: ...

    @property
    def card(self) -> ModelCard | None:
        """The card of a model that Lorimer trained, which says how it was trained."""

    def choose_default_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Return the settings to evaluate under, by section, before the overrides are applied."""

    def check(self, limits: EpisodeConfig) -> None:
        """Refuse a model that could not run any episode, without loading its weights."""

    def identify(self) -> object:
        """Return a value that changes when the model does, so that another model cannot resume its work."""

    def load(self, limits: EpisodeConfig) -> "Sampler | ExternalSampler": ...


class TokenModel:
    """A token model is sampled by token ids, as in training.

    Its weights are loaded into this process, unless a model server or a custom engine is given.
    """

    def __init__(
        self,
        name: str,
        names: ArgumentNames = PYTHON_NAMES,
        engine_url: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        self.name = name
        self._names = names
        self._engine_url = engine_url
        self._engine = engine
        self._files: ModelFiles | None = None

    def fetch(self) -> ModelFiles:
        """Return the model's files, downloading them the first time."""
        if self._files is None:
            is_loaded_here = not self._engine_url and self._engine is None
            self._files = resolve_model(self.name, self._names, with_weights=is_loaded_here)
        return self._files

    @property
    def card(self) -> ModelCard | None:
        return self.fetch().card

    def choose_default_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        return self.card.model_dump(include={"episode", "sandbox"}) if self.card else {}

    def check(self, limits: EpisodeConfig) -> None:
        from lorimer.gateway.template import load_template

        load_template(self.fetch().folder).configure(limits)  # This refuses a template that cannot be read.

    def identify(self) -> list[str]:
        folder = self.fetch().folder
        files = [folder / name for name in _TOKENIZER_FILES]
        digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
        # A server's weights are not on this machine, so there the model's name counts too.
        return [fingerprint(folder), *digests, self.name if self._engine_url else ""]

    def load(self, limits: EpisodeConfig) -> "Sampler":
        from lorimer.rollout.samplers import (
            EmbeddedSampler,
            RemoteSampler,
            ServerEndpoint,
            TokenizerOnlySampler,
        )

        folder = self.fetch().folder
        if self._engine:
            return TokenizerOnlySampler(folder, self._engine)
        if self._engine_url:
            server = ServerEndpoint(self._engine_url, os.environ.get(KEY_VARIABLE), self.name)
            return RemoteSampler(server, TokenizerOnlySampler(folder))

        from lorimer.model.policy import Policy  # This imports torch.

        return EmbeddedSampler(Policy(folder, limits.context_tokens))


class EndpointModel:
    """An endpoint model is reached through a chat API. Lorimer has neither its weights nor its tokens."""

    card = None

    def __init__(
        self, name: str, url: str, api: str, api_key_env: str | None, names: ArgumentNames = PYTHON_NAMES
    ) -> None:
        self.name = name
        self._url = url
        self._names = names
        self._label = names.endpoint or "endpoint"
        values = {"url": url, "model": name, "api": api, "api_key_env": api_key_env}
        try:
            self._endpoint = EndpointConfig.model_validate(values)
        except ValidationError as error:
            _, problem = pick_first_problem(error)
            raise InputError(f"{self._label}: {explain_value(problem)}") from error

    def choose_default_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        limits = choose_generous_limits(overrides, self._names, _ENDPOINT_CONTEXT_TOKENS)
        return {"episode": limits | {"concurrency": _ENDPOINT_CONCURRENCY}}

    def check(self, limits: EpisodeConfig) -> None:
        """Make one call with a tool, which finds a wrong address or key, or a server without tool calls."""
        tool = Tool("bash", "run it", make_text_schema("command"))
        request = Request([Message("user", "Say OK.")], (tool,), max_tokens=limits.reply_tokens)
        client = self._connect(limits)
        try:
            asyncio.run(client.ask(request, retries=1))
        except InfrastructureError as error:
            problem = str(error)
            if is_context_overflow(error):
                problem += (
                    f"; use {self._names.settings} to bring episode.reply_tokens below {limits.reply_tokens}"
                )
            raise InputError(problem) from error

    def identify(self) -> list[str | None]:
        return [self._url, self._endpoint.model, self._endpoint.api]

    def load(self, limits: EpisodeConfig) -> "ExternalSampler":
        from lorimer.rollout.rollouts import ExternalSampler

        return ExternalSampler(self._connect(limits).ask)

    def _connect(self, limits: EpisodeConfig) -> ExternalModel:
        return ExternalModel(self._endpoint, self._label, limits.temperature)

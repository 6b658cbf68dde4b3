"""This module works out the values of a Dockerfile's variables, without having its base image."""

import re

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.wording import format_bytes
from lorimer.tasks.docker.errors import make_container_error
from lorimer.tasks.docker.syntax import expand_word, split_first_word, split_quoted_words

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These images have the usual PATH and no WORKDIR, and of other variables at most the ones below.
_PLAIN_IMAGE = re.compile(
    r"(docker\.io/|(\S+/)?library/)?(scratch|debian|ubuntu|alpine|busybox|python|node)([:@].*)?"
)
_SET_BY_A_PLAIN_IMAGE = re.compile(r"LANG|GPG_KEY|PYTHON_\w+|(NODE|YARN)_VERSION")
_SET_BY_THE_BUILDER = re.compile(r"(BUILD|TARGET)(PLATFORM|OS|OSVERSION|ARCH|VARIANT)|TARGETSTAGE")


def is_plain_image(name: str) -> bool:
    """Return whether an image is known to have the default PATH, no WORKDIR and hardly any variables."""
    return bool(_PLAIN_IMAGE.fullmatch(name))


class DockerfileVariables:
    """DockerfileVariables holds the ARG and ENV values that a Dockerfile has set so far.

    It raises NeedsContainer for a value that would come from the base image or the builder. With
    `has_default_path`, PATH starts as the default one whatever the base image is.
    """

    def __init__(self, has_default_path: bool) -> None:
        self.env: dict[str, str] = {}
        self._has_default_path = has_default_path
        self._base_image: str | None = None  # This is None until FROM.
        self._arguments: dict[str, str] = {}
        self._arguments_before_from: dict[str, str] = {}
        self._expanded_length = 0

    def expand(self, word: str) -> str:
        return expand_word(word, self._look_up_within_limit)

    def start_stage(self, base_image: str) -> None:
        """Apply FROM. An ARG before it has no value after it, until it is declared again."""
        self._base_image = base_image
        self._arguments_before_from = self._arguments
        self._arguments = {}

    def declare_arguments(self, arguments: str) -> None:
        """Apply ARG."""
        for word in split_quoted_words(arguments):
            name, has_default, default = word.partition("=")
            if not name:
                raise ValueError("each word should be NAME or NAME=value")
            if name in self.env or _SET_BY_THE_BUILDER.fullmatch(name):
                raise make_container_error(
                    f"the Dockerfile's ARG {name} has a value that depends on the builder"
                )
            if has_default:
                self._arguments[name] = self.expand(default)
            elif name in self._arguments_before_from:
                self._arguments[name] = self._arguments_before_from[name]

    def set_env(self, arguments: str) -> None:
        """Apply ENV. Every value on the line is expanded with the variables as they were before the line."""
        words = split_quoted_words(arguments)
        pairs = [word.split("=", 1) for word in words] if "=" in words[0] else [split_first_word(arguments)]
        if any(len(pair) == 1 or not pair[0] for pair in pairs):
            raise ValueError("each word should be NAME=value")
        self.env |= {self.expand(name): self.expand(value) for name, value in pairs}

    def _look_up_within_limit(self, name: str) -> str | None:
        """Look up a variable, and count its length, since values can double on each line."""
        value = self._look_up(name)
        self._expanded_length += len(value or "")
        if self._expanded_length > input_limits.SETTINGS_BYTES:
            limit = format_bytes(input_limits.SETTINGS_BYTES)
            raise TaskError(f"the Dockerfile's variables stand for over {limit}")
        return value

    def _look_up(self, name: str) -> str | None:
        for values in (self.env, self._arguments):
            if name in values:
                return values[name]

        if self._base_image is None:
            if _SET_BY_THE_BUILDER.fullmatch(name):
                raise make_container_error(f"the Dockerfile uses ${name}, whose value depends on the builder")
            return None

        is_plain = is_plain_image(self._base_image)
        if name == "PATH" and (is_plain or self._has_default_path):
            return DEFAULT_PATH
        if is_plain and not _SET_BY_A_PLAIN_IMAGE.fullmatch(name):
            return None
        raise make_container_error(
            f"the Dockerfile uses ${name}, whose value may come from {self._base_image}"
        )

"""This module fetches tasks from a git repository, whose location is written as in Docker: URL#REF:FOLDER."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.redaction import detect_secret, explain_secret_refusal
from lorimer.core.wording import format_bytes
from lorimer.tasks.files.listing import SourceTooLarge, check_source_size

CREDENTIAL_VARIABLES = ("GIT_TOKEN", "GIT_USERNAME", "GIT_SSH_KEY", "GIT_KNOWN_HOSTS")
_URL = re.compile(
    r"(?:git\+)?((?:https?|ssh|git|file)://[^\s#]+|\w[\w.-]*@\w[\w.-]*:[^\s#]+)(?:#([^:]*)(?::(.*))?)?"
)
_FETCH_SECONDS = 1800
_PACK_FILES = ".git/objects/pack/*"
# A git hook, or a shell inside another repository, would have set these.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_CREDENTIAL_HELPER = (
    '!f() { echo "username=${GIT_USERNAME:-x-access-token}"; echo "password=$GIT_TOKEN"; }; f'
)
_NO_ACCESS = re.compile(
    r"Authentication failed|could not read Username|Permission denied|error: 40[13]|Host key", re.I
)
_NO_ANSWER = re.compile(
    r"(Failed to|Couldn't) connect|Could not resolve|timed out|error: 5\d\d|"
    r"Connection (reset|refused)|early EOF",
    re.I,
)


@dataclass(frozen=True)
class Repository:
    """A Repository names a folder of a git repository, at a branch, tag or commit."""

    url: str
    ref: str
    folder: str

    @classmethod
    def parse(cls, text: str) -> "Repository | None":
        """Return the repository that a location names, or None if it is not a git URL.

        Raise InputError if the ref is malformed, or if the location holds a secret, since a run stores it.
        """
        match = _URL.fullmatch(text)
        if not match:
            return None

        url = match[1]
        ref = match[2] or "HEAD"
        folder = (match[3] or "").strip("/")
        secret = detect_secret(text) or _find_credential_part(url)
        if secret:
            raise InputError(explain_secret_refusal(secret, "leave that out, and set GIT_TOKEN"))
        if not re.fullmatch(r"\w[\w./+@-]*", ref) or ".." in ref:
            raise InputError(f"{ref!r} is no branch, tag or commit; write URL#REF:FOLDER")
        return cls(url, ref, folder)

    def check_out(self, scratch: Path, commit: str | None, variables: Mapping[str, str]) -> tuple[Path, str]:
        """Check out `commit`, or else the ref, under `scratch`. Return the tasks' path and the commit."""
        if not shutil.which("git"):
            raise InputError("tasks in a repository need git, which is not installed")

        clone = _Clone(scratch, self.url, variables)
        clone.run("init", "--quiet")
        revision = self._fetch(clone, commit or self.ref)
        try:
            commit_hash = clone.run("rev-parse", "--verify", f"{revision}^{{commit}}")
        except InputError:
            raise InputError(f"{self.url} has no commit {revision}") from None

        check_tree_size(clone.folder, commit_hash, self.url)
        clone.run("checkout", "--quiet", "--detach", commit_hash)
        shutil.rmtree(clone.folder / ".git")

        path = clone.folder / self.folder
        if not (path.exists() and path.resolve().is_relative_to(clone.folder.resolve())):
            raise InputError(f"{self.url} has no {self.folder} at {self.ref}")
        return path, commit_hash

    def fetch_history(self, scratch: Path, variables: Mapping[str, str]) -> Path:
        """Return a repository under `scratch` whose HEAD is the ref, with all of its history."""
        clone = _Clone(scratch, self.url, variables)
        clone.run("init", "--quiet")
        clone.run("fetch", "--quiet", "--", self.url, self.ref)
        clone.run("update-ref", "--no-deref", "HEAD", "FETCH_HEAD^{commit}")
        return clone.folder

    def _fetch(self, clone: "_Clone", revision: str) -> str:
        """Fetch a revision, without its history if the server allows. Return its name in the clone."""
        try:
            clone.run("fetch", "--quiet", "--depth=1", "--", self.url, revision)
        except SourceTooLarge:
            raise
        except InputError as error:
            may_be_commit = re.fullmatch(r"[0-9a-f]{7,64}", revision)
            if not may_be_commit:
                if "couldn't find remote ref" in str(error):
                    raise InputError(f"{self.url} has no branch or tag {self.ref}") from None
                raise
            # No server sends a commit by a short hash, and some send none by any hash, so fetch everything.
            clone.run("fetch", "--quiet", "--tags", "--", self.url, "+refs/heads/*:refs/remotes/origin/*")
            return revision
        return "FETCH_HEAD"


def _find_credential_part(url: str) -> str | None:
    """Name a part of a URL that no repository's address needs, and that is therefore taken for a secret."""
    if re.match(r"https?://[^/]*@|\w+://[^/@]*:[^/@]*@", url):
        return "a name or password before a URL's @"
    return "a URL's query" if re.match(r"https?://.*\?", url) else None


def make_git_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without those that would point git at another repository."""
    return {name: value for name, value in variables.items() if name not in _REPOSITORY_VARIABLES}


def check_tree_size(repository: Path, commit: str, source: str) -> None:
    """Measure a commit's files before they are written, since a small repository can expand to terabytes."""
    with subprocess.Popen(
        ["git", "ls-tree", "-r", "-t", "--long", commit],
        cwd=repository,
        env=make_git_environment(os.environ),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as listing:
        sizes = (line.split()[3] for line in listing.stdout or ())
        check_source_size(source, (int(size) if size.isdigit() else 0 for size in sizes))


class _Clone:
    """A _Clone runs git in a new folder, with the user's credentials and within the size limit."""

    def __init__(self, scratch: Path, url: str, variables: Mapping[str, str]) -> None:
        self.folder = scratch / "tasks"
        self.folder.mkdir()
        self._url = url
        self._env = make_git_environment(variables) | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}

        settings = [
            "core.autocrlf=false",
            "core.hooksPath=/dev/null",
            "fetch.unpackLimit=1",  # All that is fetched goes into one file, whose size can be limited.
            "http.lowSpeedLimit=1",
            "http.lowSpeedTime=120",
        ]
        host = re.match(r"https?://[^/]+", url)
        if host and variables.get("GIT_TOKEN"):
            # The token is offered to this host alone.
            settings += ["credential.helper=", f"credential.{host[0]}.helper={_CREDENTIAL_HELPER}"]
        self._options = [word for setting in settings for word in ("-c", setting)]

        ssh = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
        for name, option in (("GIT_SSH_KEY", "IdentityFile"), ("GIT_KNOWN_HOSTS", "UserKnownHostsFile")):
            if variables.get(name):
                file = scratch / name
                file.touch(0o600)
                file.write_text(variables[name].replace("\r\n", "\n").strip() + "\n")
                ssh += ["-o", f'{option}="{file}"', "-o", "IdentitiesOnly=yes"]
                self._env["GIT_SSH_COMMAND"] = shlex.join(ssh)

    def run(self, *arguments: str) -> str:
        """Run git and return its output. A network failure is an InfrastructureError, so it is retried."""
        size_limiter = ["sh", "-c", f'ulimit -f {input_limits.FETCHED_BYTES // 512}; exec "$@"', "sh"]
        try:
            result = subprocess.run(
                [*size_limiter, "git", *self._options, *arguments],
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_FETCH_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InfrastructureError(f"{self._url} took over {_FETCH_SECONDS} s") from None
        if not result.returncode:
            return os.fsdecode(result.stdout).strip()

        if any(pack.stat().st_size >= input_limits.FETCHED_BYTES for pack in self.folder.glob(_PACK_FILES)):
            raise SourceTooLarge(f"{self._url} holds over {format_bytes(input_limits.FETCHED_BYTES)}")
        stderr = " ".join(result.stderr.decode(errors="replace").split())[:400]
        if _NO_ACCESS.search(stderr):
            raise InputError(
                f"{self._url} refused access ({stderr}); check GIT_TOKEN, or GIT_SSH_KEY and GIT_KNOWN_HOSTS"
            )
        message = f"git failed on {self._url}: {stderr}"
        if _NO_ANSWER.search(stderr):
            raise InfrastructureError(message)
        raise InputError(message)

"""Tasks in a git repository, written as for Docker: URL#REF:FOLDER."""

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
from lorimer.tasks.files.listing import TooLarge, check_fetched

CREDENTIAL_VARIABLES = ("GIT_TOKEN", "GIT_USERNAME", "GIT_SSH_KEY", "GIT_KNOWN_HOSTS")
_URL = re.compile(
    r"(?:git\+)?((?:https?|ssh|git|file)://[^\s#]+|\w[\w.-]*@\w[\w.-]*:[^\s#]+)(?:#([^:]*)(?::(.*))?)?"
)
_FETCH_SECONDS = 1800
_PACKS = ".git/objects/pack/*"
# A hook, or a shell inside another repository, would have set these.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_HELPER = '!f() { echo "username=${GIT_USERNAME:-x-access-token}"; echo "password=$GIT_TOKEN"; }; f'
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
    url: str
    ref: str
    folder: str

    @classmethod
    def parse(cls, text: str) -> "Repository | None":
        if not (found := _URL.fullmatch(text)):
            return None
        url = found[1]
        ref = found[2] or "HEAD"
        folder = (found[3] or "").strip("/")
        secret = detect_secret(text) or _place_for_a_secret(url)
        if secret:
            raise InputError(explain_secret_refusal(secret, "leave that out, and set GIT_TOKEN"))
        if not re.fullmatch(r"\w[\w./+@-]*", ref) or ".." in ref:
            raise InputError(f"{ref!r} is no branch, tag or commit; write URL#REF:FOLDER")
        return cls(url, ref, folder)

    def check_out(self, scratch: Path, commit: str | None, variables: Mapping[str, str]) -> tuple[Path, str]:
        """The tasks' place under `scratch`, and the commit. Without one it is the ref's."""
        if not shutil.which("git"):
            raise InputError("tasks in a repository need git, which is not installed")
        git = _Git(scratch, self.url, variables)
        git("init", "--quiet")
        try:
            git("fetch", "--quiet", "--depth=1", "--", self.url, commit or self.ref)
            wanted = "FETCH_HEAD"
        except TooLarge:
            raise
        except InputError as error:
            if not re.fullmatch(r"[0-9a-f]{7,64}", wanted := commit or self.ref):
                if "couldn't find remote ref" in str(error):
                    raise InputError(f"{self.url} has no branch or tag {self.ref}") from None
                raise
            # No server gives a commit by a short name, and some give none by any.
            git("fetch", "--quiet", "--tags", "--", self.url, "+refs/heads/*:refs/remotes/origin/*")
        try:
            found = git("rev-parse", "--verify", f"{wanted}^{{commit}}")
        except InputError:
            raise InputError(f"{self.url} has no commit {wanted}") from None
        check_tree(git.tree, found, self.url)
        git("checkout", "--quiet", "--detach", found)
        shutil.rmtree(git.tree / ".git")
        place = git.tree / self.folder
        if not (place.exists() and place.resolve().is_relative_to(git.tree.resolve())):
            raise InputError(f"{self.url} has no {self.folder} at {self.ref}")
        return place, found

    def fetch_history(self, scratch: Path, variables: Mapping[str, str]) -> Path:
        """Return a repository under `scratch` whose HEAD is the ref, with all of its history."""
        git = _Git(scratch, self.url, variables)
        git("init", "--quiet")
        git("fetch", "--quiet", "--", self.url, self.ref)
        git("update-ref", "--no-deref", "HEAD", "FETCH_HEAD^{commit}")
        return git.tree


def _place_for_a_secret(url: str) -> str | None:
    """A repository's address needs neither of these parts, so one is taken for a secret whatever it holds."""
    if re.match(r"https?://[^/]*@|\w+://[^/@]*:[^/@]*@", url):
        return "a name or password before a URL's @"
    return "a URL's query" if re.match(r"https?://.*\?", url) else None


def git_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _INHERITED}


def check_tree(repository: Path, commit: str, source: str) -> None:
    """Measure a commit's files before they are written, since a small repository can stand for terabytes."""
    with subprocess.Popen(
        ["git", "ls-tree", "-r", "-t", "--long", commit],
        cwd=repository,
        env=git_variables(os.environ),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as listing:
        sizes = (line.split()[3] for line in listing.stdout or ())
        check_fetched(source, (int(size) if size.isdigit() else 0 for size in sizes))


class _Git:
    def __init__(self, scratch: Path, url: str, variables: Mapping[str, str]) -> None:
        self.tree = scratch / "tasks"
        self._url = url
        self.tree.mkdir()
        own = git_variables(variables)
        self._env = own | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        settings = [
            "core.autocrlf=false",
            "core.hooksPath=/dev/null",
            "fetch.unpackLimit=1",  # All that is fetched goes into one file, whose size can be limited.
            "http.lowSpeedLimit=1",
            "http.lowSpeedTime=120",
        ]
        if own.get("GIT_TOKEN") and (host := re.match(r"https?://[^/]+", url)):
            settings += [
                "credential.helper=",
                f"credential.{host[0]}.helper={_HELPER}",
            ]  # for that host alone
        self._options = [word for setting in settings for word in ("-c", setting)]
        ssh = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
        for name, option in (("GIT_SSH_KEY", "IdentityFile"), ("GIT_KNOWN_HOSTS", "UserKnownHostsFile")):
            if own.get(name):
                (file := scratch / name).touch(0o600)
                file.write_text(own[name].replace("\r\n", "\n").strip() + "\n")
                ssh += ["-o", f'{option}="{file}"', "-o", "IdentitiesOnly=yes"]
                self._env["GIT_SSH_COMMAND"] = shlex.join(ssh)

    def __call__(self, *words: str) -> str:
        limited = ["sh", "-c", f'ulimit -f {input_limits.FETCHED_BYTES // 512}; exec "$@"', "sh"]
        try:
            result = subprocess.run(
                [*limited, "git", *self._options, *words],
                cwd=self.tree,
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
        if any(pack.stat().st_size >= input_limits.FETCHED_BYTES for pack in self.tree.glob(_PACKS)):
            raise TooLarge(f"{self._url} holds over {format_bytes(input_limits.FETCHED_BYTES)}")
        said = " ".join(result.stderr.decode(errors="replace").split())[:400]
        if _NO_ACCESS.search(said):
            raise InputError(
                f"{self._url} refused access ({said}); check GIT_TOKEN, or GIT_SSH_KEY and GIT_KNOWN_HOSTS"
            )
        raise (InfrastructureError if _NO_ANSWER.search(said) else InputError)(
            f"git failed on {self._url}: {said}"
        )

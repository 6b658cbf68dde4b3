"""This module moves a test script's downloads into the task's image, so that its tests need no network."""

import re
import shlex
from dataclasses import dataclass, field

from lorimer.tasks.docker.build_plan import split_dockerfile
from lorimer.tasks.docker.syntax import iter_instructions

RUNNER = "/opt/test-runner"
# A test script that starts with these lines uses the image's packages, and its `uv run X` simply runs X.
USE_RUNNER = f"""export VIRTUAL_ENV={RUNNER} PATH="{RUNNER}/bin:$PATH"
uv() {{ if [ "$1" = run ]; then shift; fi; "$@"; }}
export -f uv"""
# These commands only prepare for an installation, and can be dropped.
_PREPARATION = re.compile(
    r"apt(-get)? (-\S+ )*update[^;|]*|curl .*astral\.sh/uv/.*\| *sh"
    r"|(source|\.) \S*(/\.local/bin/env|/bin/activate)\"?"
    r"|uv (venv|init)\b[^;|]*|python3? -m venv \S+|rm -rf /var/lib/apt/lists/\*"
)
_APT = re.compile(r"(?:DEBIAN_FRONTEND=\w+ )?apt(?:-get)? (?:-\S+ )*install (.+)")
_PIP = re.compile(r"(?:uv pip install|uv add|pip3? install|python3? -m pip install) (.+)")
_GAP = r"(?:[ \t]|\\\n)+"
_UVX = re.compile(
    rf"(?P<lead>[ \t]*(?:(?:if|!|then|\w+=\S*){_GAP})*)(?:(?P<uvx>uvx)|uv run(?={_GAP}-)){_GAP}"
    rf"(?P<options>(?:(?:--with|-w|--from|--python|-p)(?:=|{_GAP})\S+{_GAP})*)(?P<tool>\w[\w-]*)\s"
)
_HARMLESS_FLAGS = re.compile(
    r"-[yqU]+|--(yes|quiet|upgrade|system|no-cache-dir|no-install-recommends|break-system-packages)"
)
_PACKAGE = re.compile(r"[A-Za-z0-9][\w.+\[\],=<>~!*:-]*")


@dataclass
class Installations:
    """Installations lists the packages that a script installs."""

    script: str = ""
    """What remains of the script once those installations are taken out."""
    apt: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)


def extract_installations(script: str) -> Installations:
    """Take the installations out of a test script.

    A line is taken only if all of it is understood. Any other line stays, and may make the gate fail.
    """
    installations = Installations()
    kept_lines = []
    for line in re.findall(r"(?:.*\\\n)*.*\n?", script):
        uvx_call = _UVX.match(line)
        if uvx_call and _record_uvx_packages(uvx_call, installations):
            kept_lines.append(f"{uvx_call['lead']}{RUNNER}/bin/{line[uvx_call.start('tool') :]}")
            continue

        code = re.sub(r"\\\n|\s#.*", " ", line)
        commands = [" ".join(part.split()) for part in re.split("&&|;", code)]
        on_this_line = Installations()
        if all(record_installation(command, on_this_line) for command in commands):
            installations.apt += on_this_line.apt
            installations.pip += on_this_line.pip
            kept_lines.append(":\n")  # An empty `if` would not parse.
        else:
            kept_lines.append(line)
    installations.script = "".join(kept_lines)

    # curl is nearly always installed only to fetch uv.
    still_uses_curl = "curl" in re.sub(r"#.*", "", installations.script)
    installations.apt = [name for name in installations.apt if name != "curl" or still_uses_curl]
    return installations


def record_installation(command: str, installations: Installations) -> bool:
    """Record the packages that a command installs, and return whether the command does nothing else."""
    for pattern, packages in ((_APT, installations.apt), (_PIP, installations.pip)):
        match = pattern.fullmatch(command)
        if not match:
            continue
        try:
            words = [word for word in shlex.split(match[1]) if not _HARMLESS_FLAGS.fullmatch(word)]
        except ValueError:
            return False
        packages += words
        return all(map(_PACKAGE.fullmatch, words))
    return bool(_PREPARATION.fullmatch(command))


def _record_uvx_packages(call: re.Match[str], installations: Installations) -> bool:
    """Record the packages of a call to `uvx` or `uv run`, and return whether they were all understood.

    The image's own Python stands in for any version that the call asks for.
    """
    options = re.sub(r"\\\n|(?<=--with)=|(?<=--from)=|(?<=--python)=", " ", call["options"])
    words = [word.strip("\"'") for word in options.split()]
    option_values = zip(words[::2], words[1::2], strict=True)
    packages = [value for option, value in option_values if option not in ("--python", "-p")]
    if not all(map(_PACKAGE.fullmatch, packages)):
        return False

    installations.pip += packages
    tool_is_a_package = call["uvx"] and "--from" not in words
    if tool_is_a_package:
        installations.pip.append(call["tool"])
    return True


def add_test_runner(dockerfile: str, installations: Installations) -> str:
    """Return a Dockerfile that also installs these packages, and pytest.

    The new lines follow the last line that must be built, so fixtures can still change without a build.
    """
    built, rest = split_dockerfile(dockerfile)
    apt = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends"
    venv = f"python3 -m venv --clear --system-site-packages {RUNNER}"
    has_pytest = any(re.match(r"pytest\b(?!-)", name) for name in installations.pip)
    pip_packages = installations.pip if has_pytest else [*installations.pip, "pytest"]

    lines = [f"RUN {apt} {shlex.join(dict.fromkeys(installations.apt))}"] if installations.apt else []
    lines.append(f"RUN {venv} || ({apt} python3 python3-venv ca-certificates && {venv})")
    lines.append(f"RUN {RUNNER}/bin/pip install --no-cache-dir {shlex.join(dict.fromkeys(pip_packages))}")
    user = _find_final_user(built)
    if user:
        lines = ["USER root", *lines, f"USER {user}"]
    return "\n".join([built, "# What the tests would download.", *lines, rest, ""])


def _find_final_user(dockerfile: str) -> str | None:
    """Return the user that the last stage of a Dockerfile sets, if it sets one."""
    user = None
    for keyword, arguments in iter_instructions(dockerfile):
        if keyword == "USER":
            user = arguments
        elif keyword == "FROM":
            user = None
    return user

"""Moving a test script's downloads into the task's image, so that its tests need no network."""

import re
import shlex
from dataclasses import dataclass, field

from lorimer.tasks.docker.build_plan import split_dockerfile
from lorimer.tasks.docker.syntax import iter_instructions

RUNNER = "/opt/test-runner"
USE_RUNNER = f"""export VIRTUAL_ENV={RUNNER} PATH="{RUNNER}/bin:$PATH"
uv() {{ if [ "$1" = run ]; then shift; fi; "$@"; }}
export -f uv"""
_WITHOUT_EFFECT = re.compile(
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
    """`script` is what is left to run at test time."""

    script: str = ""
    apt: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)


def setup_of(script: str) -> Installations:
    """A line is taken only if all of it is understood. Any other stays, and may fail the gate."""
    setup, kept = Installations(), []
    for line in re.findall(r"(?:.*\\\n)*.*\n?", script):
        if (tool := _UVX.match(line)) and _take_tool(tool, setup):
            kept.append(f"{tool['lead']}{RUNNER}/bin/{line[tool.start('tool') :]}")
            continue
        found = Installations()
        commands = [" ".join(part.split()) for part in re.split("&&|;", re.sub(r"\\\n|\s#.*", " ", line))]
        if all(record_installation(command, found) for command in commands):
            setup.apt += found.apt
            setup.pip += found.pip
            kept.append(":\n")  # an empty `if` would not parse
        else:
            kept.append(line)
    setup.script = "".join(kept)
    # Nearly always it was there only to fetch uv.
    setup.apt = [name for name in setup.apt if name != "curl" or "curl" in re.sub(r"#.*", "", setup.script)]
    return setup


def record_installation(command: str, setup: Installations) -> bool:
    """Note the packages that a command installs, and say whether that is all that it does."""
    for pattern, packages in ((_APT, setup.apt), (_PIP, setup.pip)):
        if found := pattern.fullmatch(command):
            try:
                words = [word for word in shlex.split(found[1]) if not _HARMLESS_FLAGS.fullmatch(word)]
            except ValueError:
                return False
            packages += words
            return all(map(_PACKAGE.fullmatch, words))
    return bool(_WITHOUT_EFFECT.fullmatch(command))


def _take_tool(call: re.Match[str], setup: Installations) -> bool:
    """The image's own Python stands for any that uvx is asked for."""
    words = [
        word.strip("\"'")
        for word in re.sub(r"\\\n|(?<=--with)=|(?<=--from)=|(?<=--python)=", " ", call["options"]).split()
    ]
    packages = [
        value
        for option, value in zip(words[::2], words[1::2], strict=True)
        if option not in ("--python", "-p")
    ]
    if is_understood := all(map(_PACKAGE.fullmatch, packages)):
        setup.pip += [*packages, call["tool"]] if call["uvx"] and "--from" not in words else packages
    return is_understood


def with_runner(dockerfile: str, setup: Installations) -> str:
    """After the last line that must be built, so that fixtures can still change without a build."""
    built, rest = split_dockerfile(dockerfile)
    user = None
    for keyword, words in iter_instructions(built):
        user = words if keyword == "USER" else None if keyword == "FROM" else user
    apt = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends"
    venv = f"python3 -m venv --clear --system-site-packages {RUNNER}"
    lines = [f"RUN {apt} {shlex.join(dict.fromkeys(setup.apt))}"] if setup.apt else []
    lines.append(f"RUN {venv} || ({apt} python3 python3-venv ca-certificates && {venv})")
    packages = (
        setup.pip if any(re.match(r"pytest\b(?!-)", name) for name in setup.pip) else [*setup.pip, "pytest"]
    )
    lines.append(f"RUN {RUNNER}/bin/pip install --no-cache-dir {shlex.join(dict.fromkeys(packages))}")
    if user:
        lines = ["USER root", *lines, f"USER {user}"]
    return "\n".join([built, "# What the tests would download.", *lines, rest, ""])

"""Running the agent and the tests as the users that task.toml names."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from shlex import join

from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import CommandResult

Chore = Callable[[str, int], Awaitable[CommandResult]]

_TABLE_BYTES = 1 << 18


@dataclass(frozen=True)
class Account:
    """`switch` goes before a command."""

    uid: str = ""
    switch: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


async def accounts_of(users: Collection[str], default: str | None, chore: Chore) -> dict[str | None, Account]:
    """None stands for the image's user."""
    own = (await chore('echo "$UID"', 100)).output.strip()
    people, groups = [
        [line.split(":") for line in (await chore(f"cat /etc/{name}", _TABLE_BYTES)).output.splitlines()]
        for name in ("passwd", "group")
    ]
    accounts: dict[str | None, Account] = {}
    for key, user in [*((user, user) for user in users), (None, default or own)]:
        name, _, group = user.partition(":")
        entry = next((row for row in people if len(row) > 5 and name in (row[0], row[2])), None)
        if entry is None and not name.isdecimal():
            raise TaskError(f"task.toml asks for the user {name}, whom its image does not have")
        uid, gid, home = (entry[2], entry[3], entry[5]) if entry else (name, "0", "/")
        gid = next((row[2] for row in groups if len(row) > 2 and row[0] == group), group or gid)
        switch = (
            "/usr/bin/setpriv",
            f"--reuid={uid}",
            f"--regid={gid}",
            "--init-groups" if entry else "--clear-groups",
        )
        accounts[key] = Account(uid) if uid == own else Account(uid, switch, {"HOME": home})
        if uid != own and (tried := await chore(join([*switch, "true"]), 400)).exit_code:
            needs = "util-linux's setpriv in its image, and a container that starts as root"
            raise TaskError(f"running as the user {user} needs {needs} ({tried.output.strip()})")
    return accounts

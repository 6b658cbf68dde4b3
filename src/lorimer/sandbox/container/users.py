"""This module looks up the users that task.toml names, so that the agent and the tests can run as them."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from shlex import join

from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import CommandResult

# This runs a script in the container's first process, and keeps so many bytes of its output.
_Evaluate = Callable[[str, int], Awaitable[CommandResult]]

_MAX_TABLE_BYTES = 1 << 18


@dataclass(frozen=True)
class Account:
    """An Account says how to run a command as one of a container's users."""

    uid: str = ""
    prefix: tuple[str, ...] = ()
    """The words that go before a command to switch user. The first process's own user needs none."""
    env: dict[str, str] = field(default_factory=dict)


async def resolve_accounts(
    users: Collection[str], image_user: str | None, evaluate: _Evaluate
) -> dict[str | None, Account]:
    """Return the account of each user, given as NAME or NAME:GROUP. The key None has the image's user."""
    shell_uid = (await evaluate('echo "$UID"', 100)).output.strip()
    passwd = await _read_table("passwd", evaluate)
    groups = await _read_table("group", evaluate)

    users_by_key: dict[str | None, str] = {user: user for user in users}
    users_by_key[None] = image_user or shell_uid

    accounts: dict[str | None, Account] = {}
    for key, user in users_by_key.items():
        account = _look_up_account(user, passwd, groups)
        if account.uid == shell_uid:
            accounts[key] = Account(shell_uid)
            continue

        result = await evaluate(join([*account.prefix, "true"]), 400)
        if result.exit_code:
            needs = "util-linux's setpriv in its image, and a container that starts as root"
            raise TaskError(f"running as the user {user} needs {needs} ({result.output.strip()})")
        accounts[key] = account
    return accounts


async def _read_table(name: str, evaluate: _Evaluate) -> list[list[str]]:
    result = await evaluate(f"cat /etc/{name}", _MAX_TABLE_BYTES)
    return [line.split(":") for line in result.output.splitlines()]


def _look_up_account(user: str, passwd: list[list[str]], groups: list[list[str]]) -> Account:
    """Find a user by name or number. A number need not be in /etc/passwd."""
    name, _, group = user.partition(":")
    entry = next((row for row in passwd if len(row) > 5 and name in (row[0], row[2])), None)
    if entry:
        _, _, uid, gid, _, home = entry[:6]
    elif name.isdecimal():
        uid = name
        gid = "0"
        home = "/"
    else:
        raise TaskError(f"task.toml asks for the user {name}, whom its image does not have")

    gid = next((row[2] for row in groups if len(row) > 2 and row[0] == group), group or gid)
    groups_option = "--init-groups" if entry else "--clear-groups"
    prefix = ("/usr/bin/setpriv", f"--reuid={uid}", f"--regid={gid}", groups_option)
    return Account(uid, prefix, {"HOME": home})

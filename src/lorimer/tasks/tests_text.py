"""What a task's tests say of their own needs."""

import re

from lorimer.core.text import decode
from lorimer.tasks.harbor import Step, Task

_MOST_FILES, _BYTES_A_FILE = 20, 50_000
_HERE = r"(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])"
# An address alone may be a log's, in a task about reading logs.
_CALLS_A_PROCESS = re.compile(
    rf"(://|/dev/tcp/|\(\s*[\"']|(?i:host)\W{{1,6}}|\b(curl|wget|nc|ssh|psql|mysql|redis-cli)\b.{{0,200}}){_HERE}"
    r"|\b(pgrep|pidof|AF_UNIX|unix-socket|redis-cli)\b"
)


def text_of_tests(step: Step) -> str:
    """Of its scripts, and not of the data beside them."""
    scripts = [
        path
        for folder in step.tests
        for path in sorted(folder.glob("*"))
        if path.suffix in (".sh", ".py", ".js", ".bats")
    ]
    texts = []
    for path in scripts[:_MOST_FILES]:
        if path.is_file():
            with path.open("rb") as file:
                texts.append(decode(file.read(_BYTES_A_FILE)))
    return "\n".join(texts)


def keeps_processes(task: Task) -> bool:
    """Whether what an agent leaves running stays. Where the tests call nothing, it could only cheat."""
    if isinstance(wanted := task.metadata.get("keeps_processes"), bool):
        return wanted
    if task.sidecars or task.healthcheck or task.is_verifier:
        return False
    texts = [text_of_tests(step) for step in task.steps if not step.separate_verifier]
    texts += [hook.command for step in task.steps for hook in step.collect_hooks]
    return any(map(_CALLS_A_PROCESS.search, texts))

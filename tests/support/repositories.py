"""Small git repositories with a history of fixes."""

import hashlib
import random
import subprocess

from lorimer.tasks.files.archives import ARCHIVE_PATTERN, TreeFile
from support.tasks import make_task

# A runner of its own starts far sooner than pytest. Each file in tests/ is one test, and 77 skips it.
RUNNER = """#!/bin/bash
{
  echo '<testsuite name="">'
  for file in tests/*.sh; do
    bash "$file" >/dev/null 2>&1
    case $? in 0) result= ;; 77) result='<skipped/>' ;; *) result='<failure/>' ;; esac
    echo "<testcase name='$file'>$result</testcase>"
  done
  echo '</testsuite>'
} >"$1"
"""
TEST_COMMAND = "bash run.sh {junit}"


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "core.autocrlf=false"]
    command = ["git", "-C", str(folder), *identity, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, message, files):
    """Commit these files, where None removes one. Return the commit's short id."""
    if not (folder / ".git").exists():
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "--quiet", "--initial-branch=main")
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", message)
    return git(folder, "rev-parse", "HEAD")[:8]


def checking(call, expected):
    return f'. ./words.sh\n[ "$({call})" = {expected} ]\n'


def words_repository(folder):
    """Make a library in shell whose newest commit is a tested fix. Return that commit's short id."""
    start = {
        "run.sh": RUNNER,
        "words.sh": "greet() { echo hello; }\npart() { echo by; }\n",
        "tests/greet.sh": checking("greet", "hello"),
        "tests/broken.sh": "false\n",
    }
    commit(folder, "Start", start)
    fix = {
        "words.sh": "greet() { echo hello; }\npart() { echo bye; }\n",
        "tests/part.sh": checking("part", "bye"),
        "CHANGELOG.md": "Parting is spelt right.\n",
    }
    return commit(folder, "Spell the parting word as bye (#7)\n\nSigned-off-by: test <test@example.com>", fix)


def archived_task(folder, pool, files):
    """Make a task whose /app holds these files, by way of shared archives."""
    make_task(
        folder,
        {"environment/Dockerfile": f"FROM debian:bookworm\nWORKDIR /app\nADD tree/{ARCHIVE_PATTERN} .\n"},
    )
    tree = [
        TreeFile(path, 0o100644, len(data), hashlib.md5(data).hexdigest()) for path, data in files.items()
    ]
    pool.place(tree, lambda group: [files[file.path] for file in group], folder / "environment/tree")
    return folder


def noise(count, size=50_000):
    """Return files that do not compress."""
    return {f"data/{number}": random.Random(number).randbytes(size) for number in range(count)}


def bytes_on_disk(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())

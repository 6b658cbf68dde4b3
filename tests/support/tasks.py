from pathlib import Path

PASS_IF = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def make_task(folder: Path, files=None) -> Path:
    """A small task as a user would write it. `files` adds or replaces files; None removes one."""
    texts = {
        "task.toml": 'schema_version = "1.4"\n',
        "instruction.md": "Create the file done.\n",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\n",
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
        "tests/test.sh": PASS_IF.format("[ -f /app/done ]"),
    } | (files or {})
    for name, text in texts.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder

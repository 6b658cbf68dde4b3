"""This module writes a MiniWoB page as a Harbor task.

Nothing in the agent's sandbox decides the reward. A separate verifier gets only the log of the agent's
actions, and plays them on its own copy of the page.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from shlex import join

import tomlkit

from lorimer.tasks.editing import edit_task_file
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.miniwob.site import Site
from lorimer.tasks.miniwob.survey import SITE_FOLDER, SurveyedPage, build_screen
from lorimer.tasks.screen.oracle import ACTIONS_FILE
from lorimer.tasks.screen.packing import PYTHON, build_replay_archive
from lorimer.tasks.screen.program.session import ACTION_LOG

DOCKERFILE = f"""FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \\
    python3 chromium-headless-shell fonts-liberation && rm -rf /var/lib/apt/lists/*
WORKDIR /app
COPY site {SITE_FOLDER}
"""
_TASK_FILE = {
    "schema_version": "1.4",
    "agent": {"timeout_sec": 600},
    "verifier": {"timeout_sec": 120, "environment_mode": "separate"},
    "environment": {"network_mode": "no-network"},
}
_TEST_SCRIPT = f"""#!/bin/bash
log={ACTION_LOG}
# A log which says that nothing was earned is believed, because that saves starting a browser.
if [ ! -s $log ] || tail -n 1 $log | grep -Eq '"result": (null|0.0)}}$'; then
  reward=0
else
  reward=$(@REPLAY_COMMAND@) || exit
fi
echo "$reward" > /logs/verifier/reward.txt
"""
_ORACLE = f"""#!/bin/bash
# The verifier plays these actions, so they need not be played here too.
cp /solution/{ACTIONS_FILE} {ACTION_LOG}
"""


def write_environment(site: Site, pages: Iterable[str], folder: Path) -> None:
    """Begin a task whose sandbox has a browser and these pages."""
    site.copy_pages(pages, folder / "environment/site")
    write_texts(folder, {"task.toml": tomlkit.dumps(_TASK_FILE), "environment/Dockerfile": DOCKERFILE})


def write_problem(page: SurveyedPage, folder: Path) -> None:
    """Make a task pose one problem, in place of any other. Its environment must have that page."""
    spec = page.spec
    screen = build_screen(spec)
    with edit_task_file(folder) as values:
        metadata = values["metadata"]
        metadata.setdefault("tags", [spec.family])
        metadata["miniwob"] = spec.model_dump()
        metadata["screen"] = metadata.get("screen", {}) | screen.model_dump(exclude_defaults=True)

    replay = join([*PYTHON, "/tests/replay.pyz", screen.model_dump_json()])
    texts = {
        "instruction.md": f"{page.instruction}\n",
        "tests/test.sh": _TEST_SCRIPT.replace("@REPLAY_COMMAND@", replay),
    }
    if spec.has_oracle:
        texts["solution/solve.sh"] = _ORACLE
        texts[f"solution/{ACTIONS_FILE}"] = "".join(f"{json.dumps(action)}\n" for action in page.actions)
    write_texts(folder, texts)

    archive = folder / "tests/replay.pyz"
    archive.unlink(missing_ok=True)  # In a copy of a task, it may be read-only.
    archive.write_bytes(build_replay_archive())

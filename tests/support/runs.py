"""A run small enough for tests: the tiny model learns one command, and at this temperature often slips."""

import base64
import json
import re
import sys
import zlib

from lorimer.cli.main import main
from lorimer.store.batches.reading import load_batch
from lorimer.store.folder import FolderStore
from support.tasks import make_task

CONFIG = """
model = "{model}"
tasks = "{tasks}"
rounds = 2

[harness]
train = ["S0T0O0C0W0", "S1T0O1C1W0"]
held_out = ["S2T0O2C0W0"]

[episode]
max_turns = 1
reply_tokens = 16
temperature = 1.5

[warm_start]
demonstrations = 60
batch_size = 2
learning_rate = 1e-2

[curriculum]
probes = 2

[train]
steps = 3
tasks_per_step = 2
group_size = 6
learning_rate = 1e-3
checkpoint_steps = 2

[evaluation]
episodes = 6
"""


def write_inputs(folder, model):
    for name in "abcd":
        make_task(folder / "tasks" / name, {"instruction.md": f"Create the file done, <b>{name}</b>.\n"})
    make_task(folder / "tasks" / "broken", {"solution/solve.sh": "#!/bin/bash\necho '<script>'\n"})
    (folder / "config.toml").write_text(CONFIG.format(model=model, tasks=folder / "tasks"))
    return folder / "config.toml"


def exit_with_lorimer(words):
    sys.exit(main(words))


def stop_at_the_gate(monkeypatch):
    """Make a run end as if by Ctrl-C, once it has made all the checks that come before its tasks."""

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("lorimer.pipeline.stages.prepare.build_first_pool", interrupt)


def read_json(path):
    return json.loads(path.read_text())


def read_groups(run, key):
    """Return a stored batch's groups of whole episodes, as plain values."""
    return load_batch(FolderStore(str(run)), key).model_dump()["groups"]


def strip_tags(html):
    """Return a page's text, in which the words that it explains stand in their sentences."""
    return re.sub("<[^>]*>", "", html)


def packed_in(report, section):
    """What the page's script draws in that section."""
    (text,) = re.findall(
        rf'<section id="{section}"(?:(?!</section>).)*?data-items="([^"]*)"', report.read_text(), re.S
    )
    data = zlib.decompress(base64.b64decode(text))
    items = [item for item in json.loads(data) if isinstance(item, dict)]
    shared = [text for item in items for text in item.get("shared_texts", [])]
    return json.loads(data, object_hook=lambda value: shared[value["$text"]] if "$text" in value else value)


def outcome(run):
    """What a run learnt and scored, to compare two ways of getting there."""
    return read_json(run / "summary.json"), (run / "model" / "model.safetensors").read_bytes()


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts]
    return {path: path.read_bytes() for path in files}

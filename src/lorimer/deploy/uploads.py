"""Files of this machine that a run on a cluster needs. They go to the store, never into a parameter."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.recipe_file import list_recipe_files
from lorimer.model.loading.side_files import read_side_files
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.store.locations import is_remote, open_store, read_file
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.sources.seeds import is_jsonl, is_local, open_seed_tasks
from lorimer.tasks.sources.stored import StoredTasks

_FOLDER = "inputs"


def list_local_inputs(config: Config) -> list[str]:
    recipes = [spec.source for spec in map(HarnessSpec.parse, config.harness.named) if spec.is_file]
    model = [config.model] if config.model.startswith(("/", ".", "~")) or Path(config.model).exists() else []
    tasks = [] if config.tasks == BUILTIN or not is_local(config.tasks) else [config.tasks]
    return [
        location
        for location in (*model, *tasks, *recipes, config.harness.space)
        if location and not is_remote(location)
    ]


def _model_digest(folder: Path) -> str:
    """A model whose tokenizer or chat template was edited must be sent again, so those count too."""
    digest = hashlib.sha256(fingerprint(folder).encode())
    for name, data in sorted(read_side_files(folder).items()):
        digest.update(name.encode() + hashlib.sha256(data).digest())
    return digest.hexdigest()


def upload_inputs(config: Config, root: str | None, say: Callable[[str], None]) -> Config:
    """The same config, naming copies in the store. They are named by content, so each is sent once."""
    if config.continue_from and not is_remote(config.continue_from):
        raise InputError(f"continue_from: a cluster cannot reach {config.continue_from}; name a run in S3")
    if not (local := list_local_inputs(config)):
        return config
    changes: dict[str, object] = {}
    model = locate_model(config.model) if config.model in local else None
    tasks = config.tasks if config.tasks in local else None
    with open_seed_tasks(tasks) if tasks else nullcontext() as seeds:
        tasks_key = f"{_FOLDER}/tasks-{seeds.fingerprint[:20]}" if seeds else ""
    if not root or not is_remote(root):
        raise InputError(
            f"{local[0]} is on this machine; set LORIMER_STORE=s3://bucket/folder to send it there"
        )
    store = open_store(root)

    def send_model(key: str, folder: Path) -> str:
        if not store.exists(key):
            say(f"uploading to {store.locate(key)}")
            with store.new_folder(key) as copy:
                # Its links are followed, since they lead into a download cache.
                shutil.copytree(folder, copy, dirs_exist_ok=True)
        return store.locate(key)

    def send_tasks(key: str, folder: Path) -> str:
        if not store.exists(key):
            say(f"uploading to {store.locate(key)}")
            StoredTasks(store).save_by_name(key, find_tasks(folder))
        return store.locate(key)

    def send_file(path: str, beside: Sequence[str] = ()) -> str:
        files = {name: read_file(str(Path(path).parent / name)) for name in (Path(path).name, *beside)}
        key = f"{_FOLDER}/file-{hashlib.sha256(b''.join(files.values())).hexdigest()[:20]}"
        for name, data in files.items():
            store.write(f"{key}/{name}", data)
        return store.locate(f"{key}/{Path(path).name}")

    def send_recipe(spec: HarnessSpec) -> str:
        if spec.source not in local:
            return str(spec)
        return str(
            HarnessSpec(send_file(spec.source, list_recipe_files(spec.source, spec.profile)), spec.profile)
        )

    if model:
        changes["model"] = send_model(f"{_FOLDER}/model-{_model_digest(model)[:20]}", model)
    if tasks:
        changes["tasks"] = (
            send_file(tasks) if is_jsonl(tasks) else send_tasks(tasks_key, Path(tasks).expanduser())
        )
    sides = config.harness.model_dump(include={"train", "held_out"}, exclude_none=True)
    sent: dict[str, object] = {
        side: [send_recipe(HarnessSpec.parse(name)) for name in names] for side, names in sides.items()
    }
    if (space := config.harness.space) and space in local:
        sent["space"] = send_file(space)
    changes["harness"] = config.harness.model_copy(update=sent)
    return config.model_copy(update=changes)

"""This module copies to the store the local files that a run on a cluster needs.

Their content never goes into a pipeline's parameters. Copies are named by content, so each is sent once.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.recipe_file import list_recipe_files
from lorimer.model.loading.side_files import read_side_files
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.pipeline.task_pool.opening import check_tasks_suit, open_tasks
from lorimer.reward.function.code import read_reward_code
from lorimer.runs.names import Goal
from lorimer.store.base import Store
from lorimer.store.locations import is_remote, open_store, read_file
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.rows.environment import copy_shared_files
from lorimer.tasks.sources.seeds import is_local, is_task_file
from lorimer.tasks.sources.stored import StoredTasks

_FOLDER = "inputs"
_DIGEST_LENGTH = 20


def list_local_inputs(config: Config) -> list[str]:
    """Return the model, the tasks and the other files that a config names on this machine."""
    locations = []
    if config.model.startswith(("/", ".", "~")) or Path(config.model).exists():
        locations.append(config.model)
    if config.tasks != BUILTIN and is_local(config.tasks):
        locations.append(config.tasks)
    if config.rows.shared_files and is_local(config.rows.shared_files):
        locations.append(config.rows.shared_files)
    locations += [spec.source for spec in map(HarnessSpec.parse, config.harness.named) if spec.is_file]
    if config.harness.space:
        locations.append(config.harness.space)
    if config.reward.function:
        locations.append(config.reward.function)
    return [location for location in locations if location and not is_remote(location)]


def upload_inputs(
    config: Config, root: str | None, say: Callable[[str], None], goal: Goal = "train"
) -> Config:
    """Upload a config's local inputs to the store at `root`, and return a config that names the copies."""
    if config.continue_from and not is_remote(config.continue_from):
        raise InputError(f"continue_from: a cluster cannot reach {config.continue_from}; name a run in S3")
    local = list_local_inputs(config)
    if not local:
        return config

    # The inputs are opened first, so that a mistake in one is reported before a missing store.
    model_folder = locate_model(config.model) if config.model in local else None
    reward_code = read_reward_code(config.reward) if config.reward.function in local else None
    tasks_fingerprint = None
    shared_files = config.rows.shared_files
    if config.tasks in local or shared_files in local:
        with open_tasks(config) as seeds:
            check_tasks_suit(seeds, config, goal)
            tasks_fingerprint = seeds.fingerprint if config.tasks in local else None

    if not root or not is_remote(root):
        raise InputError(
            f"{local[0]} is on this machine; set LORIMER_STORE=s3://bucket/folder to send it there"
        )
    store = open_store(root)

    changes: dict[str, object] = {}
    if model_folder:
        changes["model"] = _upload_model(store, model_folder, say)
    if tasks_fingerprint is not None:
        changes["tasks"] = _upload_tasks(store, config.tasks, tasks_fingerprint, say)
    if shared_files and shared_files in local:
        location = _upload_shared_files(store, Path(shared_files).expanduser(), say)
        changes["rows"] = config.rows.model_copy(update={"shared_files": location})
    if reward_code:
        key = f"{_FOLDER}/reward-{reward_code.fingerprint}"
        reward_code.save(store.write, key)
        changes["reward"] = config.reward.with_function_in(store.locate(key))
    changes["harness"] = config.harness.model_copy(update=_upload_harness_files(store, config, local))
    return config.model_copy(update=changes)


def _upload_model(store: Store, folder: Path, say: Callable[[str], None]) -> str:
    # A model whose tokenizer or chat template was edited must be sent again, so those files count too.
    digest = hashlib.sha256(fingerprint(folder).encode())
    for name, data in sorted(read_side_files(folder).items()):
        digest.update(name.encode() + hashlib.sha256(data).digest())

    key = f"{_FOLDER}/model-{digest.hexdigest()[:_DIGEST_LENGTH]}"
    if not store.exists(key):
        say(f"uploading to {store.locate(key)}")
        with store.new_folder(key) as copy:
            # Links are followed, since they lead into a download cache.
            shutil.copytree(folder, copy, dirs_exist_ok=True)
    return store.locate(key)


def _upload_tasks(store: Store, path: str, digest: str, say: Callable[[str], None]) -> str:
    if is_task_file(path):
        return _upload_file(store, path)

    key = f"{_FOLDER}/tasks-{digest[:_DIGEST_LENGTH]}"
    if not store.exists(key):
        say(f"uploading to {store.locate(key)}")
        StoredTasks(store).save_by_name(key, find_tasks(Path(path).expanduser()))
    return store.locate(key)


def _upload_shared_files(store: Store, path: Path, say: Callable[[str], None]) -> str:
    """Upload the rows' shared file or folder as a folder, which also keeps each file's mode."""
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        copy_shared_files(path, Path(scratch))
        key = f"{_FOLDER}/shared-{hash_task(Path(scratch))}"
        if not store.exists(key):
            say(f"uploading to {store.locate(key)}")
            with store.new_folder(key) as copy:
                shutil.copytree(scratch, copy, dirs_exist_ok=True)
    return store.locate(key)


def _upload_harness_files(store: Store, config: Config, local: list[str]) -> dict[str, object]:
    """Upload the local recipes and harness space, and return the keys of [harness] that now name them."""
    changes: dict[str, object] = {}
    for key, names in config.harness.model_dump(include={"train", "held_out"}, exclude_none=True).items():
        changes[key] = [_upload_recipe(store, HarnessSpec.parse(name), local) for name in names]

    space = config.harness.space
    if space and space in local:
        changes["space"] = _upload_file(store, space)
    return changes


def _upload_recipe(store: Store, spec: HarnessSpec, local: list[str]) -> str:
    if spec.source not in local:
        return str(spec)
    location = _upload_file(store, spec.source, list_recipe_files(spec.source, spec.profile))
    return str(HarnessSpec(location, spec.profile))


def _upload_file(store: Store, path: str, neighbours: Sequence[str] = ()) -> str:
    """Upload a file together with some others from its folder, and return its new location."""
    file = Path(path)
    contents = {name: read_file(str(file.parent / name)) for name in (file.name, *neighbours)}
    digest = hashlib.sha256(b"".join(contents.values())).hexdigest()

    key = f"{_FOLDER}/file-{digest[:_DIGEST_LENGTH]}"
    for name, data in contents.items():
        store.write(f"{key}/{name}", data)
    return store.locate(f"{key}/{file.name}")

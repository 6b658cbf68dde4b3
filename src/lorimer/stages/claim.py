"""Starting a run in a folder, or recognising the one that is there."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from lorimer.config import BUILTIN, Config, HarnessConfig
from lorimer.config_file import LoadedConfig, flatten
from lorimer.errors import InputError
from lorimer.harness.names import HarnessSpec, load_recipes, name_of
from lorimer.harness.recipe import Recipe
from lorimer.model.source import fingerprint, locate_model
from lorimer.stages.outputs import RUN_FILE, RunFile
from lorimer.stages.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.tasks.harbor import find_tasks, task_digest

# These decide how much is done, how fast and where it is logged, but not what is learnt.
_MAY_CHANGE = (
    *("rounds", "tracking.", "episode.concurrency", "episode.cache_tokens"),
    *("warm_start.teacher.url", "warm_start.teacher.api_key_env"),
    *("train.micro_batch_tokens", "train.checkpoint_steps"),
)
# Compared by content, so that moving a folder does not make another run.
_BY_FINGERPRINT = ("model", "tasks")


@dataclass(frozen=True)
class Claim:
    file: RunFile
    model_folder: Path
    resumes: bool

    def stake(self, store: Store) -> Run:
        save(store, RUN_FILE, self.file)
        return Run(store)


def check_claim(loaded: LoadedConfig, store: Store, model_folder: Path | None = None) -> Claim:
    """Writes nothing. Refuses inputs that are not there, and a folder that holds anything else."""
    config = loaded.config
    earlier = Run(store) if store.exists(RUN_FILE) else None
    if earlier is None and set(store.names()) - {"lost+found"}:
        raise InputError(f"{store.locate()} holds files but no run; choose an empty or new folder")
    place = str(Path(store.locate()).resolve())
    if config.tracking.uri is None and ("?" in place or unquote(place) != place):
        raise InputError(f"{place}: MLflow cannot keep its database under a path with ? or %; rename it")
    try:
        tasks = None if config.tasks == BUILTIN else Path(config.tasks).expanduser()
        tasks_fingerprint = _tasks_fingerprint(tasks) if tasks else BUILTIN
    except InputError as error:
        raise loaded.mistake("tasks", error) from error
    recipes = _recipes(loaded)
    revision = earlier.file.model_revision if earlier and earlier.config.model == config.model else None
    try:
        folder = model_folder or locate_model(config.model, revision)
    except InputError as error:
        raise loaded.mistake("model", error) from error
    is_local = Path(config.model).expanduser().exists()
    places = {
        "model": str(folder.resolve()) if is_local else config.model,
        "tasks": str(tasks.resolve()) if tasks else BUILTIN,
        "harness": HarnessConfig(
            train=list(map(name_of, config.harness.train)),
            held_out=list(map(name_of, config.harness.held_out)),
        ),
    }
    file = RunFile(
        id=uuid.uuid4().hex,
        config=config.model_copy(update=places),
        model_fingerprint=fingerprint(folder),
        model_revision=None if is_local else folder.name,
        tasks_fingerprint=tasks_fingerprint,
        recipes=recipes,
    )
    # A run that never got past its first step has nothing to lose.
    if earlier is None or not any(map(earlier.ledger.is_done, earlier.graph.steps)):
        return Claim(file, folder, resumes=False)
    if differences := _differences(earlier, file):
        raise InputError(
            f"{store.locate()} holds a different run ({'; '.join(differences)}); choose another folder"
        )
    return Claim(
        file.model_copy(update={"id": earlier.file.id, "recipes": earlier.file.recipes}), folder, resumes=True
    )


def _recipes(loaded: LoadedConfig) -> dict[str, Recipe]:
    harness, warm_start = loaded.config.harness, loaded.config.warm_start
    try:
        recipes = load_recipes([*harness.train, *harness.held_out])
    except InputError as error:
        raise loaded.mistake("harness", error) from error
    if warm_start.demonstrations and not warm_start.teacher.url:
        for name in map(name_of, harness.train):
            if name in recipes and not recipes[name].shell_tool:
                raise loaded.mistake("harness", f"{name} needs a shell_tool, to demonstrate solutions with")
    return recipes


def _tasks_fingerprint(path: Path) -> str:
    listing = [(name, task_digest(folder)) for name, folder in find_tasks(path).items()]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _differences(earlier: Run, new: RunFile) -> list[str]:
    before, now = fixed_settings(earlier.config), fixed_settings(new.config)
    differences = [
        f"its {key} is {before.get(key)}, not {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if earlier.file.model_fingerprint != new.model_fingerprint:
        differences.append(f"it started from other weights, those of {earlier.config.model}")
    if earlier.file.tasks_fingerprint != new.tasks_fingerprint:
        differences.append(f"it has other tasks, taken from {earlier.config.tasks}")
    # Built-in recipes move on with Lorimer, and a run goes on with those that it began with.
    differences += [
        f"its recipe {name} was different"
        for name, recipe in new.recipes.items()
        if HarnessSpec.parse(name).is_file and earlier.file.recipes.get(name, recipe) != recipe
    ]
    if earlier.store.exists(f"round-{new.config.rounds + 1}"):
        differences.append(f"it has gone beyond round {new.config.rounds}")
    return differences


def fixed_settings(config: Config) -> dict[str, object]:
    settings = flatten(config.model_dump())
    return {key: settings[key] for key in settings if not key.startswith(_MAY_CHANGE + _BY_FINGERPRINT)}

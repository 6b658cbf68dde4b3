"""`continue_from` takes over a stopped run, with other settings."""

import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

from lorimer.core.errors import NonRetryableError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.signals import postpone_ctrl_c
from lorimer.pipeline.loop.train_loop import STOPPING_NOTICE
from lorimer.reward.settings import RewardConfig
from lorimer.runs.continuation.changes import affect_pass_rates, list_setting_changes
from lorimer.runs.continuation.newest_checkpoint import find_newest_checkpoint
from lorimer.runs.continuation.parts import load_earlier_parts
from lorimer.runs.run import Run
from lorimer.store.activity import is_in_use
from lorimer.store.folder import FolderStore
from lorimer.store.locations import open_store
from lorimer.store.s3 import S3Store
from lorimer.training.checkpoints.state import TrainerState
from support.runs import read_json, snapshot

ONE_STEP = ("rounds=1", "train.steps=1", "train.tasks_per_step=4", "evaluation.episodes=1")
IN_ROUND_1 = "round-1/rollout/batch-0002.json"  # one step is taken, which only the stop saves
FIRST_POOL = "round-1/curriculum/plan.json"
PROBES = "prepare/probes/scores.json"


@pytest.fixture
def run_until(lorimer, released, monkeypatch):
    """Return a function that runs the released config, and presses Ctrl-C just before a key is written."""

    def run(out, stop_at, *settings):
        config = released / "alone.toml"
        store_class = type(open_store(str(out)))
        write = store_class.write

        def interrupt(store, key, data):
            if key == stop_at:
                raise KeyboardInterrupt
            write(store, key, data)

        with monkeypatch.context() as patch:
            patch.setattr(store_class, "write", interrupt)
            result = lorimer("run", config, "--out", out, *(f"--set={setting}" for setting in settings))
        assert result.code == (130 if stop_at else 0), result.err
        return result

    return run


@pytest.fixture
def released(tmp_path):
    """A folder with a run that release 0.1.0 stopped in its second round, and its config without a series."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    config = tmp_path / "config.toml"
    (tmp_path / "alone.toml").write_text(config.read_text().replace('series = "weekly"', ""))
    return tmp_path


def open_run(location):
    return Run(open_store(str(location)))


def read_state(folder):
    """Return a trainer's state as one vector of weights, one of each moment, and AdamW's count of steps."""
    tensors = load_file(folder / "part-0/tensors.safetensors")
    vectors = [
        torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(f"{kind}.model.")])
        for kind in ("weight", "exp_avg", "exp_avg_sq")
    ]
    return *(vector.double() for vector in vectors), read_json(folder / "state.json")["optimizer_steps"]


def assert_one_adam_step(before, after, learning_rate, keeps_optimizer):
    """Check that two states are one step of AdamW apart, at that rate, with kept moments or new ones."""
    old_weights, old_mean, old_square, old_steps = before
    weights, mean, square, steps = after
    assert old_steps > 0
    if not keeps_optimizer:
        old_mean, old_square, old_steps = 0 * old_mean, 0 * old_square, 0
    assert steps == old_steps + 1

    # Only the true earlier moments give a gradient that explains both of the new ones.
    gradient = (mean - 0.9 * old_mean) / 0.1
    assert (square - (0.999 * old_square + 0.001 * gradient**2)).norm() < 1e-4 * square.norm()
    direction = mean / (1 - 0.9**steps) / ((square / (1 - 0.999**steps)).sqrt() + 1e-8)
    assert (
        weights - old_weights + learning_rate * direction
    ).norm() < 1e-2 * learning_rate * direction.norm()


def assert_same_weights(folder, other):
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (folder, other)))


@pytest.mark.long
def test_a_released_run_goes_on_with_another_learning_rate(lorimer, run_until, released):
    old = released / "run"
    new = released / "new"
    files = snapshot(old)
    before = read_state(old / "round-2/train/checkpoint-2")
    earlier = open_run(old)
    pool = earlier.load_candidates(2)
    held_out = earlier.load_split().held_out
    as_released = "episode.fenced_fallback=true"  # its default has changed, which would call for new probes
    settings = (*ONE_STEP, f"continue_from={old}", "train.learning_rate=3e-4", as_released)

    started = run_until(new, FIRST_POOL, *settings)
    assert snapshot(old) == files
    assert "at step 2 of round 2" in started.err and "the weights and the optimizer carry over" in started.err
    assert not (new / "prepare/warm-start").exists() and not (new / PROBES).exists()
    assert_same_weights(new / "prepare/inherited/reference", old / "prepare/warm-start/model")
    shutil.rmtree(old)
    run_until(new, None, *settings)

    assert_one_adam_step(before, read_state(new / "round-1/train/state"), 3e-4, keeps_optimizer=True)
    assert read_json(new / "round-1/train/update-0001.json")["logprob_gap"] < 1e-3
    assert not (new / "prepare/inherited/state").exists()
    run = open_run(new)
    assert run.load_pool(0) == pool and run.load_split().held_out == held_out
    assert run.load_pass_rates(0).keys() == {task.name for task in pool}

    (part,) = load_earlier_parts(run)
    assert [(step.round, step.step) for step in part.steps] == [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)]
    assert list(part.held_out) == ["base", "warm-start", "round-1"]
    change = "train.learning_rate from 0.001 to 0.0003"
    assert change in lorimer("status", new).out
    report = (new / "report.html").read_text()
    assert report.count('class="part-number"') == 3  # in each of the two charts, and above the changes
    assert 'title="step 6: ' in report and 'title="part 1, warm-start' in report
    assert re.search(r"train.learning_rate</code></th>\s*<td>0.001</td>\s*<td>0.0003</td>", report)
    client = MlflowClient(f"sqlite:///{new / 'mlflow.db'}")
    (logged,) = client.search_runs([client.get_experiment_by_name("lorimer").experiment_id])
    assert logged.data.tags["lorimer.earlier_checkpoint"] == "step 2 of round 2"


def test_what_cannot_be_continued_is_refused_before_a_run_is_made(lorimer, released):
    old = released / "run"

    def refuse(*settings):
        words = [f"--set={setting}" for setting in (f"continue_from={old}", *settings)]
        result = lorimer("run", released / "alone.toml", "--out", released / "new", *words)
        assert result.code == 2 and not (released / "new").exists()
        return result.err

    with FolderStore(str(old)).lock("rollout"):
        assert "is still running" in refuse()
    assert "has other weights" in refuse(f"model={old}/round-1/train/model")
    assert "holds no run" in refuse(f"continue_from={released}/typo")
    for name in ("round-2/train/checkpoint-2", "round-1/train/state", "round-1/train/model"):
        shutil.rmtree(old / name)
    assert "has been removed" in refuse()


def test_a_refusal_to_resume_gives_the_command_that_continues(lorimer, released):
    config = released / "alone.toml"
    (released / "run-part-2").mkdir()
    (released / "run-part-2/notes.txt").touch()

    result = lorimer("run", config, "--out", released / "run", "--set", "train.learning_rate = 1e-4")

    assert result.code == 2 and "its train.learning_rate is 0.001, not 0.0001" in result.err
    assert shlex.split(result.err.splitlines()[-1]) == [
        *("lorimer", "run", str(config), "--out", f"{released}/run-part-3"),
        *("--set", "train.learning_rate = 1e-4", "--set", f"continue_from={released}/run"),
    ]


def test_files_count_as_changed_by_their_contents_and_not_their_paths(released):
    file = open_run(released / "run").file

    def with_files(folder, fingerprint):
        reward = RewardConfig(function=f"{folder}/reward.py:score", files=["data"])
        config = file.config.model_copy(update={"tasks": f"{folder}/tasks", "reward": reward})
        return file.model_copy(update={"config": config, "reward_fingerprint": fingerprint})

    before = with_files("/here", "a")
    assert list_setting_changes(before, with_files("s3://there", "a")) == []
    edited = list_setting_changes(before, with_files("/here", "b"))
    assert list(map(str, edited)) == ["reward.function from /here/reward.py:score to an edited version"]
    assert affect_pass_rates(edited)


def test_a_first_ctrl_c_lets_the_step_finish_and_a_second_does_not(monkeypatch):
    monkeypatch.setattr("lorimer.core.signals.terminated.is_set", lambda: False)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    events = []
    try:
        for presses in (1, 2):
            with pytest.raises(KeyboardInterrupt), postpone_ctrl_c(partial(events.append, "announced")):
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
                events.append("finished")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert events == ["announced", "finished", "announced"]


def test_the_notice_of_a_stop_does_not_end_a_run_whose_log_has_closed(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)  # Ctrl-C reaches the `tee` in `lorimer run 2>&1 | tee log` too.
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        patch.setattr(sys, "stdout", log)  # When rich exits, it redirects this one.
        LiveProgress().say(STOPPING_NOTICE)
        with pytest.raises(BrokenPipeError):
            log.write("the log is still closed")


@pytest.mark.slow
def test_ctrl_c_as_a_round_ends_still_saves_its_last_step(lorimer, released, monkeypatch):
    save = TrainerState.save

    def press_and_save(state, key):
        signal.raise_signal(signal.SIGINT)
        save(state, key)

    monkeypatch.setattr(TrainerState, "save", press_and_save)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    words = [f"--set={setting}" for setting in (*ONE_STEP, f"continue_from={released}/run")]
    try:
        result = lorimer("run", released / "alone.toml", "--out", released / "new", *words)
    finally:
        signal.signal(signal.SIGINT, previous_handler)

    assert result.code == 130, result.err
    checkpoint = find_newest_checkpoint(open_run(released / "new"))
    assert (checkpoint.round, checkpoint.step) == (1, 1)


@pytest.mark.slow
def test_the_ranks_save_when_rollouts_beside_them_fail(lorimer, released, monkeypatch):
    failed = released / "failed"
    write = FolderStore.write

    def fail_at_second_batch(store, key, data):
        if key == IN_ROUND_1:
            raise NonRetryableError("the reward is broken")
        write(store, key, data)

    monkeypatch.setattr(FolderStore, "write", fail_at_second_batch)
    settings = (*ONE_STEP, "train.steps=3", "train.checkpoint_steps=3", "train.max_staleness=0")
    settings += ("engine.kind=embedded", f"continue_from={released}/run")
    flags = [f"--set={setting}" for setting in settings]
    result = lorimer("run", released / "alone.toml", "--out", failed, *flags)

    assert "the reward is broken" in result.err
    checkpoint = find_newest_checkpoint(open_run(failed))
    assert (checkpoint.round, checkpoint.step) == (1, 1)


@pytest.mark.slow
def test_a_continued_run_s_reward_is_mended_in_place_if_it_has_scored_nothing(lorimer, run_until, released):
    function = released / "reward.py"
    function.write_text("def score(episode):\n    return episode.task['typo']\n")
    settings = (*ONE_STEP, f"continue_from={released}/run", f"reward.function={function}:score")
    flags = [f"--set={setting}" for setting in settings]
    assert "KeyError" in lorimer("run", released / "alone.toml", "--out", released / "new", *flags).err

    function.write_text("def score(episode):\n    return 0.5\n")
    run_until(released / "new", FIRST_POOL, *settings)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [(), ("--set=engine.kind=embedded",)], ids=["in process", "server"])
def test_ctrl_c_loses_no_step_and_gives_a_command_that_works(lorimer, released, engine):
    stopped = released / "stopped"
    command = [
        "run",
        released / "alone.toml",
        "--out",
        stopped,
        f"--set=continue_from={released}/run",
        *engine,
    ]
    command += ["--set=rounds=1", "--set=train.steps=50", "--set=train.checkpoint_steps=50"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    program = [sys.executable, "-m", "lorimer", *command]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as first:
        next(line for line in first.stderr if "step 2/50" in line and "flat" in line)
        first.send_signal(signal.SIGINT)
        last_words = first.stderr.read()
    assert first.returncode == 130 and "Traceback" not in last_words
    steps = len(list(stopped.glob("round-1/train/update-*.json")))

    words = shlex.split(last_words.splitlines()[-1])[1:]
    second = lorimer(*words, *(f"--set={setting}" for setting in (*ONE_STEP, "train.learning_rate=2e-3")))

    assert second.code == 0, second.err
    before = read_state(stopped / f"round-1/train/checkpoint-{steps}")
    after = read_state(released / "stopped-part-2/round-1/train/state")
    assert_one_adam_step(before, after, 2e-3, keeps_optimizer=True)


@pytest.mark.slow
def test_an_adapter_is_trained_on_or_merged_through_a_chain_of_runs(run_until, released):
    first, second, third, fourth = (released / name for name in "abcd")
    with_kl = (*ONE_STEP, "train.kl=0.1")
    lora = ("train.lora_rank=4", "train.tasks_per_step=4")
    result = run_until(first, IN_ROUND_1, *lora, f"continue_from={released}/run")
    assert "train.lora_rank went from 0 to 4" in result.err
    before = read_state(first / "round-1/train/checkpoint-1")

    run_until(second, None, *with_kl, *lora, f"continue_from={first}")
    assert_one_adam_step(before, read_state(second / "round-1/train/state"), 1e-3, keeps_optimizer=True)
    assert read_json(second / "round-1/train/update-0001.json")["kl"] > 1e-7
    assert_same_weights(second / "prepare/inherited/reference", first / "prepare/inherited/model")

    result = run_until(third, FIRST_POOL, *with_kl, "train.lora_rank=2", f"continue_from={second}")
    assert "train.lora_rank went from 4 to 2" in result.err and "the KL term now holds" in result.err
    assert_same_weights(third / "prepare/inherited/model", second / "model")
    assert open_run(third).find_reference_key() == "prepare/inherited/model"
    locations = [part.location for part in load_earlier_parts(open_run(third))]
    assert locations == [str(released / "run"), str(first), str(second)]

    run_until(fourth, "round-1/train/manifest.json", *with_kl, f"continue_from={first}")
    assert_same_weights(fourth / "prepare/inherited/model", second / "prepare/inherited/model")
    assert read_json(fourth / "round-1/train/update-0001.json")["kl"] > 1e-7


@pytest.mark.slow
def test_a_converted_state_is_the_model_that_the_trainer_would_have_saved(run_until, released):
    lora = ("train.lora_rank=4", *ONE_STEP)
    old = released / "old"
    run_until(old, "round-1/train/manifest.json", *lora, f"continue_from={released}/run")
    assert read_state(old / "round-1/train/state")[-1] == 1
    run_until(released / "new", FIRST_POOL, *lora, f"continue_from={old}")
    assert_same_weights(released / "new/prepare/inherited/model", old / "round-1/train/model")


@pytest.mark.slow
def test_another_algorithm_gets_the_exact_weights_and_a_new_optimizer(run_until, released):
    old = released / "run"
    before = read_state(old / "round-2/train/checkpoint-2")
    settings = (*ONE_STEP, f"continue_from={old}")
    after_training = "round-1/evaluate/started.json"

    result = run_until(
        released / "ppo", after_training, *settings, "train.algorithm=ppo", "episode.max_turns=2"
    )
    assert "GRPO's gradients, not PPO's" in result.err and (released / "ppo" / PROBES).exists()
    with_head = read_state(released / "ppo/round-1/train/state")
    assert_one_adam_step(before, with_head, 1e-3, keeps_optimizer=False)

    run_until(released / "back", after_training, *ONE_STEP, f"continue_from={released}/ppo")
    without_head = read_state(released / "back/round-1/train/state")
    assert_one_adam_step(with_head, without_head, 1e-3, keeps_optimizer=False)

    named = run_until(released / "named", FIRST_POOL, *settings, "train.algorithm=grpo", "seed=5")
    assert "the weights and the optimizer carry over" in named.err
    assert open_run(released / "named").load_split().held_out == open_run(old).load_split().held_out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_at", "weights"),
    [
        ("prepare/tasks/split.json", None),
        ("prepare/warm-start/update-0002.json", None),
        ("round-1/rollout/batch-0001.json", "prepare/warm-start/model"),
        ("round-2/curriculum/plan.json", "round-1/train/model"),
    ],
)
def test_a_run_is_taken_over_wherever_it_stopped(run_until, tmp_path, stop_at, weights):
    short = (*ONE_STEP, "rounds=2", "warm_start.demonstrations=4", "curriculum.probes=1")
    run_until(tmp_path / "old", stop_at, *short)
    # The run between them stops before it has a checkpoint of its own.
    run_until(
        tmp_path / "between", "prepare/base-scores/started.json", *short, f"continue_from={tmp_path}/old"
    )

    run_until(tmp_path / "new", FIRST_POOL, *short, f"continue_from={tmp_path}/between")

    assert (tmp_path / "new/prepare/warm-start").exists() == (weights is None)
    if weights:
        assert_same_weights(tmp_path / "new/prepare/inherited/model", tmp_path / "old" / weights)
        assert open_run(tmp_path / "new").load_inheritance().keeps_optimizer == ("round-1" in weights)


@pytest.mark.slow
def test_a_series_begins_with_a_stopped_run_and_keeps_its_weights(lorimer, run_until, released):
    series = ("series=nightly", "retention.checkpoints=1", *ONE_STEP, f"continue_from={released}/run")
    files = snapshot(released / "run")
    for name in ("one", "two"):
        run_until(released / name, None, *series)
    origin = released / "one/prepare/inherited/model"
    assert read_json(released / "nightly.series/state.json")["origin"]["model"] == str(origin)
    assert (origin / "model.safetensors").exists() and snapshot(released / "run") == files

    run_until(released / "three", FIRST_POOL, *series)
    words = [f"--set={setting}" for setting in (*series, f"continue_from={released}/three")]
    refused = lorimer("run", released / "alone.toml", "--out", released / "four", *words)
    assert refused.code == 2 and "leave out `series`" in refused.err

    result = run_until(released / "alone", None, *ONE_STEP, f"continue_from={released}/three")
    assert "the weights carry over" in result.err
    assert_same_weights(
        released / "alone/prepare/inherited/model", Path(open_run(released / "three").base_model)
    )


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_in_s3_goes_on_over_two_ranks_with_its_optimizer(run_until, released, s3, lora_rank):
    lora = f"train.lora_rank={lora_rank}"
    run_until(f"{s3}/old", IN_ROUND_1, lora, "train.tasks_per_step=4", f"continue_from={released}/run")
    old = S3Store(f"{s3}/old")
    listing = old.hash_listing()
    before = read_state(old.folder("round-1/train/checkpoint-1"))

    settings = (*ONE_STEP, lora, "train.cpu_ranks=2", "train.learning_rate=5e-4", f"continue_from={s3}/old")
    result = run_until(f"{s3}/new", "round-1/evaluate/started.json", *settings)

    assert "ZeRO-3 over 2 ranks" in result.err and old.hash_listing() == listing
    new = S3Store(f"{s3}/new")
    assert_one_adam_step(before, read_state(new.folder("round-1/train/state")), 5e-4, keeps_optimizer=True)
    assert read_json(new.folder("round-1/train") / "update-0001.json")["logprob_gap"] < 1e-3


@pytest.mark.slow
def test_in_s3_only_a_lock_that_is_renewed_means_a_running_run(s3):
    store = S3Store(s3)
    with store.lock("rollout"):
        assert is_in_use(store, "train")
    store.write(".locks/train/of-a-killed-process", b"")
    assert not is_in_use(store, "train")

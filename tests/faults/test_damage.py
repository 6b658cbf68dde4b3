"""One flipped bit, in each kind of file that a run goes on from."""

import shutil
from unittest.mock import Mock

import pytest

from lorimer.core.errors import Damaged, InfrastructureError, LorimerError
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.loop.replay import Replay
from lorimer.pipeline.recovery.damaged_files import find_damaged_key, recover_file
from lorimer.pipeline.recovery.retries import run_with_recovery
from lorimer.runs.outputs import Plan
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from support.runs import outcome

pytestmark = pytest.mark.long


def flip(file):
    """In a digit or a tensor, so that the file still parses. It may be a hard link, so it is replaced."""
    data = bytearray(file.read_bytes())
    at = next(
        at for at in range(len(data) // 2, 0, -1) if file.suffix != ".json" or data[at : at + 1] in b"2468"
    )
    data[at] ^= 1
    file.unlink()
    file.write_bytes(data)


@pytest.fixture(scope="module")
def stopped(lorimer, tiny_config, tmp_path_factory):
    """Runs that were stopped as they were about to write a file."""
    folders = {}
    write = FolderStore.write
    for key in ("round-2/rollout/batch-0003.json", "round-2/evaluate/started.json"):

        def interrupted(store, name, data, key=key):
            if name == key:
                raise KeyboardInterrupt
            write(store, name, data)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FolderStore, "write", interrupted)
            folder = tmp_path_factory.mktemp("stopped") / "run"
            if folders:
                shutil.copytree(folders["training"], folder)
            assert lorimer("run", tiny_config, "--out", folder).code == 130
        folders["trained" if folders else "training"] = folder
    return folders


@pytest.fixture
def resume(stopped, lorimer, tiny_config, tmp_path):
    def call(moment, *patterns, stage=None):
        run = shutil.copytree(stopped[moment], tmp_path / "run", ignore=shutil.ignore_patterns("mlflow*"))
        files = [min(run.glob(pattern)) for pattern in patterns]
        list(map(flip, files))
        result = (
            lorimer("stage", *stage, "--run", run) if stage else lorimer("run", tiny_config, "--out", run)
        )
        assert result.code == 0 and "Traceback" not in result.err, result.err
        named = files[0].parents[1] if "tasks/*" in patterns[0] else files[0]
        assert f"{named} is damaged" in result.err
        return Run(FolderStore(str(run))), result.err

    return call


@pytest.mark.parametrize(
    ("moment", "pattern"),
    [
        ("training", "round-2/train/checkpoint-2/part-0/*.safetensors"),
        ("training", "round-2/rollout/scores-0001.json"),
        ("training", "round-1/evaluate/manifest.json"),
        ("trained", "round-2/train/model/model.safetensors"),
        ("trained", "round-2/rollout/batch-0002.json"),
        pytest.param("trained", "round-2/rollout/batch-0002/texts/*", marks=pytest.mark.slow),
    ],
)
def test_what_can_be_made_again_is_and_the_run_ends_as_if_whole(resume, finished, tmp_path, moment, pattern):
    resume(moment, pattern)
    assert outcome(tmp_path / "run") == outcome(finished[0])


def test_a_stage_by_itself_goes_back_as_far_as_it_must(resume, finished):
    run, _ = resume("trained", "round-2/train/model/tokenizer.json", stage=("evaluate", "--round=2"))
    assert run.evaluations() == Run(FolderStore(str(finished[0]))).evaluations()


def test_a_damaged_task_is_fetched_again(resume, stopped, finished, tmp_path):
    digest = Run(FolderStore(str(stopped["trained"]))).load_split().held_out[0].digest
    resume("trained", f"tasks/*{digest}/tests/test.sh")
    assert outcome(tmp_path / "run") == outcome(finished[0])


def test_a_damaged_rewrite_comes_back_and_no_round_is_lost(resume, stopped, finished, tmp_path):
    digest = next(one.digest for one in Run(FolderStore(str(stopped["trained"]))).load_pool(2) if one.parent)
    _, said = resume("trained", f"tasks/*{digest}/tests/test.sh")
    assert "/synthesis makes it again" in said and "step 1/3" not in said
    assert outcome(tmp_path / "run") == outcome(finished[0])


def test_a_checkpoint_whose_figures_are_lost_rolls_nothing_back(stopped, tmp_path):
    run = Run(FolderStore(str(shutil.copytree(stopped["trained"], tmp_path / "run"))))
    recover_file(run, "round-2/train/update-0001.json")
    assert (
        Replay(run, 2, 1, True).record_step(2, True)
        == run.load_step_metrics(run.graph.unit("train", 2))[1].history
    )
    assert not run.store.exists("round-2/train/rolled-back.json")


def test_going_back_is_not_forgotten_when_it_is_cut_short(stopped, tmp_path):
    run = Run(FolderStore(str(shutil.copytree(stopped["trained"], tmp_path / "run"))))
    flip(tmp_path / "run/round-2/curriculum/plan.json")
    go_back = Mock(side_effect=[OSError, None])
    with pytest.raises(OSError):
        run_with_recovery(
            run, lambda: run.load("round-2/curriculum/plan.json", Plan), Mock(), "evaluate", go_back
        )
    for _ in range(2):
        run_with_recovery(run, lambda: None, Mock(), "evaluate", go_back)
    assert go_back.call_count == 2


def test_with_model_and_state_both_damaged_the_round_is_run_again(resume):
    _, said = resume(
        "trained", "round-2/train/model/model.safetensors", "round-2/train/state/part-0/*.safetensors"
    )
    assert "state/part-0" in said and "round 2, step 1/3" in said and "discarded" not in said


@pytest.mark.parametrize(
    "file", [pytest.param("batch-0001.json", marks=pytest.mark.slow), "batch-0001/calls/*"]
)
def test_batches_of_weights_that_cannot_come_back_are_discarded(resume, file):
    run, said = resume(
        "training", "round-2/train/checkpoint-2/part-0/*.safetensors", f"round-2/rollout/{file}"
    )
    assert [one.discarded for one in run.load_step_metrics(run.graph.unit("train", 2))] == [True, True, False]
    assert "step 1/3: the batch is discarded, because its file was damaged" in said
    assert "step 2/3: the batch is discarded, because it was sampled with rolled-back weights" in said
    assert run.load_step_metrics(run.graph.unit("train", 2))[2].logprob_gap < 1e-3


def test_what_cannot_be_recovered_is_named(lorimer, finished, tiny_config, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    flip(run / "model/model.safetensors")
    exam = ("--tasks", run, "--harness", "S0T0O0C0W0")
    assert f"{run}/model/model.safetensors is damaged" in lorimer("eval", "--model", run / "model", *exam).err
    flip(run / "run.json")
    result = lorimer("run", tiny_config, "--out", run)
    assert result.code == 2 and f"{run}/run.json is damaged: its checksum does not match" in result.err


def test_only_a_typed_error_about_this_run_names_a_file_to_recover(finished):
    run = Run(FolderStore(str(finished[0])))
    key = "round-1/train/model/a file with spaces"
    damaged = Damaged(run.store.locate(key), "its checksum does not match")
    wrapped = InfrastructureError("the model server answered 400")
    wrapped.__cause__ = damaged
    assert find_damaged_key(run, damaged) == find_damaged_key(run, wrapped) == key

    # A task's output, quoted in an error, could say anything.
    assert find_damaged_key(run, InfrastructureError(f"{run.store.locate('judge/x')} is damaged")) is None
    assert find_damaged_key(run, Damaged(f"{run.location}-2/{key}", "it is missing")) is None


@pytest.mark.parametrize("is_running", [False, True], ids=["as it starts", "as it loads other weights"])
@pytest.mark.slow
def test_a_model_server_reports_damaged_weights_by_their_key(finished, tmp_path, is_running):
    run = Run(FolderStore(str(shutil.copytree(finished[0], tmp_path / "run"))))
    key = "round-1/train/model/model.safetensors"
    flip(tmp_path / "run" / key)
    engine = build_context(run, Mock(), needs_servers=True).engine
    try:
        if is_running:
            engine.sampler("round-2/train/model")
        with pytest.raises(LorimerError) as raised:
            engine.sampler("round-1/train/model")
    finally:
        engine.release()
    assert find_damaged_key(run, raised.value) == key

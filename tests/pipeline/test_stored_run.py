"""A run that a release has stored. It must always open, report and resume: never change a fixture."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from lorimer.runs.own_files import EPISODES_NAME
from support.runs import read_groups, read_json, strip_tags

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("*.tar.xz"))


@pytest.fixture(params=FIXTURES, ids=lambda file: file.name)
def stored(request, tmp_path):
    """A series of one run, stopped in its second round, beside its config, model and tasks."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_it_opens_reports_and_resumes(lorimer, stored):
    run = stored / "run"
    before = lorimer("status", run, "--json").json()
    assert (before["finished"], before["steps"], len(before["evaluations"])) == (False, 5, 9)
    assert lorimer("report", run).code == 0
    assert "From warm-start to round-1" in strip_tags((run / "report.html").read_text())
    assert lorimer("export", run, "--format=parquet", "--out", stored / "episodes.parquet").code == 0

    journal = [read_json(file)["groups"][0][0] for file in run.glob("round-2/rollout/.episodes/step-3/*")]
    result = lorimer("run", stored / "config.toml", "--out", run)
    assert result.code == 0 and "damaged" not in result.err, result.err
    assert "round 2, step 3/3" in result.err and "step 2/3" not in result.err and "afresh" not in result.err
    # The release had journaled all of the last step's episodes. Their timings show that none was run again.
    groups = read_groups(run, "round-2/rollout/batch-0003.json")
    assert [read_json(file)["format"] for file in sorted(run.glob("round-2/rollout/batch-*.json"))] == [
        1,
        1,
        2,
    ]
    timings = sorted(episode["sampling_seconds"] for group in groups for episode in group)
    assert len(journal) == 12 and timings == sorted(episode["sampling_seconds"] for episode in journal)
    tokens = [
        call["completion_token_ids"] for group in groups for episode in group for call in episode["calls"]
    ]
    assert sorted(tokens) == sorted(
        call["completion_token_ids"] for episode in journal for call in episode["calls"]
    )
    assert not (run / "round-2/rollout/.episodes").exists()
    assert read_json(run / "round-2/train/update-0003.json")["logprob_gap"] < 1e-3
    assert read_json(run / "summary.json")["evaluations"][:9] == before["evaluations"]
    assert lorimer("series", "status", stored / "weekly", "--json").json()["history"][-1]["run"] == "run"
    AutoModelForCausalLM.from_pretrained(run / "model")


def test_a_newer_format_is_refused_by_name(lorimer, stored):
    file = stored / "run/round-1/synthesis/pool.json"
    file.write_text(json.dumps(read_json(file) | {"format": 99}))
    for command in (("report", stored / "run"), ("run", stored / "config.toml", "--out", stored / "run")):
        result = lorimer(*command)
        assert result.code == 2 and f"{file} has format 99, from a newer Lorimer" in result.err
    assert read_json(file)["format"] == 99


@pytest.mark.long
def test_every_document_of_a_run_carries_its_version(finished):
    theirs = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    files = [
        one for one in finished[0].rglob("*.json") if one.name not in theirs and "mlflow" not in str(one)
    ]
    assert len(files) > 50 and FIXTURES
    for file in files:
        assert read_json(file)["format"] == (2 if EPISODES_NAME.fullmatch(file.name) else 1)


def test_an_export_masks_a_secret_that_it_stored_and_leaves_out_those_tokens(lorimer, stored, monkeypatch):
    monkeypatch.setenv("STORED_TOKEN", "touch done")
    assert lorimer("export", stored / "run", "--format=atif", "--out", stored / "atif").code == 0
    texts = [file.read_text() for file in (stored / "atif").iterdir()]
    masked = [text for text in texts if "[STORED_TOKEN]" in text]
    assert masked and not any("token_ids" in text for text in masked)
    assert not any("touch done" in text for text in texts)


def test_an_export_keeps_a_word_that_is_also_some_password(lorimer, stored, monkeypatch):
    def exported(name):
        assert lorimer("export", stored / "run", "--format=atif", "--out", stored / name).code == 0
        return {file.name: file.read_text() for file in (stored / name).iterdir()}

    clean = exported("clean")
    messages = [step["message"] for text in clean.values() for step in json.loads(text)["steps"]]
    monkeypatch.setenv("POSTGRES_PASSWORD", re.search(r"\b[a-z]{8,12}\b", " ".join(messages))[0])
    assert exported("again") == clean

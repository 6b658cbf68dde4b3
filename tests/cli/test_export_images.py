"""`lorimer export` on episodes with screenshots."""

import json

import pandas
import pytest

from support.packages import validate_atif
from support.screenshots import IMAGE_TOKENS, make_gui_episode, make_screenshot
from support.watching import ScriptedRun, make_episode

SHARED, OTHER, LOST = map(make_screenshot, range(3))


@pytest.fixture
def export(lorimer, tmp_path):
    run = ScriptedRun(tmp_path / "run").start_training()
    failed = make_gui_episode(SHARED, LOST, reward=0, remark=OTHER.reference)
    run.take_step([make_gui_episode(SHARED, OTHER), failed], [make_episode("text", 1)])
    run.store.remove(f"images/{LOST.name}")

    def call(export_format, name, *flags):
        options = ("--format", export_format, "--out", tmp_path / name, "--kind=training", *flags)
        return lorimer("export", tmp_path / "run", *options)

    return call


def read_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_parquet_names_its_images_and_has_each_once_beside_it(export, tmp_path):
    result = export("parquet", "all.parquet")
    assert result.code == 0 and "the export lacks 1 image" in result.err and LOST.name in result.err
    assert read_files(tmp_path / "all.images") == {SHARED.name: SHARED.data, OTHER.name: OTHER.data}

    table = pandas.read_parquet(tmp_path / "all.parquet")
    names = [[list(message["images"]) for message in transcript] for transcript in table.transcript]
    assert names == [[[SHARED.name], [], [OTHER.name], []], [[SHARED.name], [], [], []], [[], [], []]]
    place = {"name": OTHER.name, "start": 1, "length": IMAGE_TOKENS, "max_edge": None}
    assert list(table.calls[0][1]["images"]) == [place]


def test_a_folder_in_the_images_way_is_left_alone(export, tmp_path):
    (tmp_path / "all.images").mkdir()
    result = export("parquet", "all.parquet", "--passed")
    assert result.code == 2 and "all.images, which exists" in result.err
    assert not (tmp_path / "all.parquet").exists()


@pytest.mark.long
def test_atif_has_image_parts_that_harbor_accepts(export, tmp_path):
    assert export("atif", "atif").code == 0
    files = sorted((tmp_path / "atif").glob("*.json"))
    assert len(files) == 3 and validate_atif(files) == ""
    assert read_files(tmp_path / "atif/images") == {SHARED.name: SHARED.data, OTHER.name: OTHER.data}

    _, click, answer = json.loads(files[0].read_text())["steps"]
    assert click["observation"]["results"][0]["content"] == [
        {"type": "text", "text": "clicked\n"},
        {"type": "image", "source": {"media_type": "image/png", "path": f"images/{OTHER.name}"}},
    ]
    places = [(place["name"], place["start"]) for place in answer["extra"]["images"]]
    assert places == [(SHARED.name, 1), (OTHER.name, 8)]
    assert answer["metrics"]["prompt_token_ids"][7:] == [1, *[9] * IMAGE_TOKENS, 2]

    (tmp_path / "atif/images" / OTHER.name).unlink()
    assert OTHER.name in validate_atif(files)

import asyncio
import re
import shutil
from pathlib import Path

import pytest

import lorimer as api
from lorimer.runs.run import Run
from lorimer.seams import Generation
from lorimer.store.folder import FolderStore
from support.runs import read_json

pytestmark = pytest.mark.long

PAGE = Path(__file__).parents[2] / "docs/reference/python.md"


def test_the_docs_examples_train_with_their_own_writer_and_sandboxes(tiny_config, tmp_path, monkeypatch):
    short = {
        "steps = 3": "steps = 1",
        "demonstrations = 60": "demonstrations = 0",
        "probes = 2": "probes = 3",
    }
    text = re.sub("|".join(short), lambda found: short[found[0]], tiny_config.read_text())
    (tmp_path / "lorimer.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Run, "tracking_uri", None)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)), names)
    run = Run(FolderStore("runs/hints"))
    result = names["result"]
    assert {one.technique for one in run.load_synthesis(1).rewrites} == {"hint"}
    assert all("One command is enough" in run.task(entry).instruction for entry in run.load_pool(1))
    assert {run.task(entry).folder for entry in run.load_split().held_out} <= set(names["opened"])
    rows = read_json(tmp_path / "runs/hints/summary.json")["evaluations"]
    assert all(vars(one).items() <= row.items() for one, row in zip(result.evaluations, rows, strict=True))
    assert Path(result.report).is_file() and names["scores"][0].episodes == 2 * len(run.load_split().held_out)


def test_an_engine_of_ones_own_is_asked_in_place_of_the_model(tiny_model, tiny_config, policy, capsys):
    class Scripted:
        async def generate(self, prompt, sampling):
            tokens = policy.tokenizer.encode("```bash\ntouch done\n```", add_special_tokens=False)
            tokens.append(min(policy.stop_tokens))
            return Generation(tokens, [0.0] * len(tokens))

    task = tiny_config.parent / "tasks/a"
    settings = {"episode": {"max_turns": 1}}
    (score,) = api.evaluate(
        tiny_model, task, ["S0T0O0C0W0"], attempts=3, settings=settings, engine=Scripted(), quiet=True
    )
    assert (score.episodes, score.passed) == (3, 3) and not capsys.readouterr().out
    levels = PAGE.parents[2] / "examples/harnesses/levels.toml"
    (score,) = api.evaluate(
        tiny_model, task, "S0T0O0C0W0L1", space=levels, settings=settings, engine=Scripted()
    )
    assert (score.harness, score.passed) == ("S0T0O0C0W0L1", 1)


def test_a_store_of_ones_own_is_found_by_its_scheme(lorimer, finished, tmp_path, monkeypatch):
    shutil.copytree(finished[0], tmp_path / "held", ignore=shutil.ignore_patterns("mlflow*"))
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lorimer.stores]\nmine = my_store:open_it\n")
    (tmp_path / "my_store.py").write_text(
        "from lorimer.store.folder import FolderStore\n"
        f"def open_it(address): return FolderStore(address.replace('mine:/', {str(tmp_path)!r}))\n"
    )
    assert lorimer("status", "mine://held").code == 2
    monkeypatch.syspath_prepend(tmp_path)
    assert "round-2" in lorimer("status", "mine://held").out


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"train.step": 1}, "did you mean"),
        ({"seed": None}, "seed cannot be None"),
        ({"model": Path('no "such"')}, 'no "such"'),
        ({"harness.weights": {"a.b": 0}}, "harness.weights"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(tiny_config, tmp_path, settings, said):
    with pytest.raises(api.InputError, match=said):
        api.run(tiny_config, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_arguments_of_the_wrong_kind_are_named(tiny_config, tiny_model, tmp_path):
    with pytest.raises(api.InputError, match="config should be a path"):
        api.run({"model": "m"}, tmp_path)
    with pytest.raises(api.InputError, match="a function that makes them"):
        api.run(tiny_config, tmp_path, sandboxes=api.seams.local_sandboxes())
    with pytest.raises(api.InputError, match=r"missing\.toml"):
        api.evaluate(tiny_model, tiny_config.parent / "tasks", [tmp_path / "missing.toml"])


def test_in_a_notebook_it_says_what_to_write(tiny_config, tmp_path):
    async def cell():
        with pytest.raises(api.InputError, match="to_thread"):
            api.run(tiny_config, tmp_path)
        with pytest.raises(api.InputError, match="rounds"):
            await asyncio.to_thread(api.run, tiny_config, tmp_path, settings={"rounds": 0})

    asyncio.run(cell())

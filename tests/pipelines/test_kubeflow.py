import json
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
import yaml
from kfp import components

from lorimer.stages.names import STAGES
from support.runs import outcome


@pytest.fixture(scope="module")
def compiled(lorimer, tiny_config, tmp_path_factory):
    file = tmp_path_factory.mktemp("kfp") / "pipeline.yaml"
    assert lorimer("compile", "--target", "kfp", "--config", tiny_config, "--out", file).code == 0
    return file, *yaml.safe_load_all(file.read_text())


def test_each_stage_is_a_container_with_the_volume(compiled):
    file, spec, platform = compiled
    executors = spec["deploymentSpec"]["executors"]
    commands = [executor["container"]["command"] for executor in executors.values()]
    assert sorted(commands) == [["lorimer", "stage", name] for name in sorted(STAGES)]
    assert platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].keys() == executors.keys()
    assert components.load_component_from_file(str(file)).name == "lorimer"


def test_no_input_dangles_nothing_is_cached_and_rounds_go_one_at_a_time(compiled):
    _, spec, _ = compiled
    for parent in [spec["root"], *spec["components"].values()]:
        for task in parent.get("dag", {}).get("tasks", {}).values():
            wanted = {
                source.get("componentInputParameter") for source in task["inputs"]["parameters"].values()
            }
            assert wanted - {None} <= parent["inputDefinitions"]["parameters"].keys()
            assert not task.get("cachingOptions", {}).get("enableCache")
    assert spec["root"]["dag"]["tasks"]["for-loop-1"]["iteratorPolicy"] == {"parallelismLimit": 1}


def test_the_compiled_commands_as_processes_learn_what_one_process_learns(compiled, finished, tmp_path):
    """No Kubeflow backend takes part: this walks the compiled graph and starts each container's command."""
    _, spec, _ = compiled
    defaults = spec["root"]["inputDefinitions"]["parameters"]
    values = {"run": tmp_path / "run", "config": defaults["config"]["defaultValue"]}

    def fill(argument):
        found = re.fullmatch(r"\{\{\$\.(inputs|outputs)\.\w+\['(\w+)'\].*", argument)
        return (
            argument if not found else str(values[found[2]] if found[1] == "inputs" else tmp_path / found[2])
        )

    def execute(dag):
        order = TopologicalSorter(
            {name: task.get("dependentTasks", []) for name, task in dag["tasks"].items()}
        )
        order.prepare()
        while ready := order.get_ready():
            started = [process for name in ready for process in start(dag["tasks"][name])]
            try:
                assert [process.wait(timeout=300) for process in started] == [0] * len(started)
            finally:
                for process in started:
                    process.kill()
            order.done(*ready)

    def start(task):
        component = spec["components"][task["componentRef"]["name"]]
        if "executorLabel" in component:
            container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
            yield subprocess.Popen(
                [sys.executable, "-m", *container["command"], *map(fill, container["args"])]
            )
        elif "parameterIterator" in task:
            for number in json.loads((tmp_path / "rounds").read_text()):
                values["round"] = number
                execute(component["dag"])
        else:
            execute(component["dag"])

    execute(spec["root"]["dag"])
    assert outcome(tmp_path / "run") == outcome(finished[0])
    assert "Held-out results" in (tmp_path / "report").read_text()

"""The shipped pipelines in the engines' stand-ins, with containers that only pretend to run."""

import json
import subprocess
import sys
from pathlib import Path

from support.engines import ENGINES

ROOT = Path(__file__).parents[2]
_OUTPUTS = {
    "location": "s3://runs/a",
    "round_numbers": "[1, 2]",
    "worker_numbers": "[1, 2, 3]",
    "product": "s3://runs/a/model",
    "promoted": "true",
    "metrics": "{}",
}


def engine(target, goal, launch, **options):
    return ENGINES[target]((ROOT / f"pipelines/compiled/{goal}.{target}.yaml").read_text(), launch, **options)


def pretending(started, ends=lambda container: None, **outputs):
    """Return a `launch` that lists its containers in `started`. `ends` may give an Exit for one."""

    def launch(container):
        started.append(container)
        artifacts = {
            name: {"artifacts": [{"metadata": {"location": f"s3://runs/a/{name}", "from": container.name}}]}
            for name in ("base_model", "tasks", "checkpoint", "model")
        }
        texts = {name: json.dumps(one["artifacts"][0]["metadata"]) for name, one in artifacts.items()}
        texts |= _OUTPUTS | {"output_metadata": json.dumps({"artifacts": artifacts})} | outputs
        return ends(container) or {path: texts.get(Path(path).stem, "") for path in container.files}

    return launch


def compile_without_lorimer(script, folder):
    """Return the YAML that a pipeline's script writes, in a process that cannot import Lorimer."""
    file = folder / "pipeline.yaml"
    code = "import runpy, sys; sys.modules['lorimer'] = None; "
    code += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    subprocess.run([sys.executable, "-c", code, ROOT / script, file], check=True)
    return file.read_text()

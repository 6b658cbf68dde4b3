"""The GPU check runs without a network, so a dependency that is not packed stops it."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
# A machine that is set up for torch, transformers and peft is expected to have these.
ON_THE_MACHINE = {
    *("aiohttp", "anyio", "certifi", "filelock", "huggingface-hub", "jinja2", "numpy", "packaging", "peft"),
    *("psutil", "pyarrow", "pyyaml", "requests", "rich", "safetensors", "scipy", "torch", "transformers"),
    *("urllib3", "uvloop"),
}
NOT_IMPORTED = {"boto3", "croniter", "hera", "kfp", "kfp-kubernetes", "kubernetes", "mcp", "py-rattler"}


def test_every_dependency_is_packed_or_accounted_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies = {Requirement(text).name.lower() for text in project["dependencies"]}
    packed = set((ROOT / "tests/gpu/requirements.txt").read_text().lower().splitlines())
    assert dependencies - packed == ON_THE_MACHINE | NOT_IMPORTED

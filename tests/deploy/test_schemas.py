"""The shipped YAML against the schemas that Kubeflow published with its oldest and newest backends.

Its API server refuses a pipeline with a field that it does not know, and our SDK is newer than any backend.
"""

import subprocess
import sys

import pytest

from support.packages import unpacked
from support.pipelines import ROOT

SCHEMAS = {
    "2.5": ("kfp-pipeline-spec==0.6.0", "kfp-kubernetes==1.5.0"),
    "2.17": ("kfp-pipeline-spec==2.17.0", "kfp-kubernetes==2.17.0"),
}


def parse(backend, files):
    pipelines, kubernetes = map(unpacked, SCHEMAS[backend])
    modules = [
        pipelines / "kfp/pipeline_spec/pipeline_spec_pb2.py",
        kubernetes / "kfp/kubernetes/kubernetes_executor_config_pb2.py",
    ]
    command = [sys.executable, "-P", ROOT / "tests/support/parse_kfp_yaml.py", *modules, *files]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("backend", SCHEMAS)
def test_a_backend_knows_every_field(backend, tmp_path):
    result = parse(
        backend, [*ROOT.glob("pipelines/compiled/*.kfp.yaml"), *ROOT.glob("components/compiled/*")]
    )
    assert result.returncode == 0, result.stderr

    # Our SDK can write this field.
    text = (ROOT / "components/compiled/train.yaml").read_text()
    (tmp_path / "new.yaml").write_text(text.replace("maxRetryCount: 2", "policy: POLICY_ALWAYS"))
    assert 'no field named "policy"' in parse(backend, [tmp_path / "new.yaml"]).stderr

"""Parse compiled pipelines strictly, as Kubeflow's API server does, with the schemas of another release.

Usage: parse_kfp_yaml.py PIPELINE_SPEC_PB2 KUBERNETES_PB2 FILE...
It needs a process of its own, because protobuf takes each schema only once.
"""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import yaml
from google.protobuf.json_format import ParseDict

if __name__ == "__main__":
    pipelines = SimpleNamespace(**runpy.run_path(sys.argv[1]))
    # The second schema imports the first, and must not get the installed one.
    sys.modules["kfp.pipeline_spec"] = SimpleNamespace(pipeline_spec_pb2=pipelines)
    kubernetes = SimpleNamespace(**runpy.run_path(sys.argv[2]))

    for file in sys.argv[3:]:
        pipeline, platform = yaml.load_all(Path(file).read_text(), yaml.CSafeLoader)
        ParseDict(pipeline, pipelines.PipelineSpec())
        ParseDict(pipeline["deploymentSpec"], pipelines.PipelineDeploymentConfig())
        ParseDict(platform, pipelines.PlatformSpec())
        for executor in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
            ParseDict(executor, kubernetes.KubernetesExecutorConfig())

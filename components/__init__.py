"""This package describes each stage as a container that an orchestrator can run.

A component holds no logic: it runs `lorimer stage NAME`. Start with `stages.py`, which lists each stage's
inputs and outputs. `kubeflow.py` and `argo.py` translate that list for the two orchestrators.
"""

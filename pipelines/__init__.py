"""This package wires the stages into pipelines. It is imported as `lorimer.deploy.pipelines`.

Start with `declaration.py`, which declares each pipeline once. `kubeflow.py` and `argo.py` compile that
declaration, and `shipped.py` writes the results to the folder `compiled`.
"""

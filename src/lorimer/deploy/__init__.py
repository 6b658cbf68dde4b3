"""This package hands a run, or a schedule of runs, to Kubeflow Pipelines or to Argo Workflows.

`lorimer submit` uses it in this order:

1. `kubeflow.py` or `argo.py` asks the server which `Orchestrator` it is.
2. `installation.py` checks that it can run in the namespace, `preflight.py` that the namespace has what the
   config names, and `kubeflow_store.py` that Kubeflow's own store will take the run.
3. `uploads.py` copies local inputs to the store.
4. `kubeflow.py` or `argo.py` sends the pipeline that `pipelines/` compiles.

`estimate.py` says what a run will take, for `--dry-run`. Its hours come from `duration.py` and `speed.py`.
`smoke/` makes and follows the run of `--smoke`.
"""

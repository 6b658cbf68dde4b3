"""This package is Lorimer's client for Kubernetes. It knows nothing of training or of harnesses.

Start with `api.py`, which sends the requests, and `stage_pod.py`, which describes the pod that a stage runs
in. A stage starts two kinds of pod. `pool.py` creates the short-lived ones that sandboxes use, and
`jobs.py` and `gang.py` run the Jobs for model servers and the trainer. `janitor.py` deletes what is left of
both kinds when a Workflow is over.
"""

"""This package evaluates models outside a run, for `lorimer.evaluate`, `lorimer eval` and `lorimer compare`.

Start with `scoring.py`. It takes a model from `models.py`, scores it on a suite of tasks and harnesses from
`suite.py`, and may keep the result in a folder from `folder.py`.
"""

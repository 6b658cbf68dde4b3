"""Prometheus metrics. docs/reference/metrics.md lists them.

gateway.py, engine.py and trainer.py count their events in the registry of registry.py, and endpoint.py serves
it. A label's values always come from a short fixed list, so no metric holds a name, a text or a secret.
"""

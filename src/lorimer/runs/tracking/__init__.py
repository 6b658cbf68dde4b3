"""Logging a run to MLflow, which mirrors the store and never holds up training."""

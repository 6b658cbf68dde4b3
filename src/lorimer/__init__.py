"""Lorimer. docs/runs.md names the stable interface; of the modules, only `lorimer.verl` is part of it."""

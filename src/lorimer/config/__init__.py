"""This package assembles a run's config from each package's own settings, and loads and describes it.

Start with `whole.py`, which defines `Config`. `loading.py` reads a file and applies overrides, and
`schema.py` generates the JSON Schema and the tables of the configuration reference.
"""

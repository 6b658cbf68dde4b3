"""This package reads, generates, imports, compares and stores tasks.

A task is a Harbor folder, whether a user wrote it, Lorimer generated it or a writer rewrote it, or else it is
a row of a file. Start with `task.py`, which defines `Task`, and `harbor/reader.py`, which loads a folder.

- `harbor/` reads a task folder and its task.toml.
- `rows/` makes tasks from the rows of a JSON Lines, CSV or Parquet file.
- `docker/` interprets the task's Dockerfile and compose file.
- `files/` lists, hashes and diffs a task's files, and shares large ones between tasks.
- `builtin/` generates the built-in tasks.
- `screen/` runs a task's browser or desktop, and `miniwob/` makes such tasks from MiniWoB's pages.
- `importers/` converts benchmarks, JSON Lines and git commits into tasks.
- `overlap/` finds tasks that duplicate each other, or that would leak a held-out task.
- `sources/` fetches a run's seed tasks, and keeps tasks in a store.
"""

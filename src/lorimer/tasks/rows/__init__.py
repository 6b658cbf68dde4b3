"""This package makes tasks from the rows of a JSON Lines, CSV or Parquet file.

A row has no folder of its own. All the rows share one task folder, their environment, which holds the shared
files and has no tests. A row's `Task` is that environment's, with the row's prompt as its instruction and the
whole row as its metadata. Nothing else of a row is ever written where a sandbox could read it.

Start with `read_rows` in `row_set.py`.
"""

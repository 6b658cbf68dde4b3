"""This package makes new tasks, and checks every task before it is used.

- `gate/` holds the checks that a task must pass, whoever wrote it.
- `writers/` rewrites tasks as the curriculum has planned, with a language model or without one.
- `mining/` makes tasks from the commits of a git repository.
"""

"""This package reads a Harbor task folder into a `Task`.

Start with `load_task` in `reader.py`. `task_file.py` is the schema of task.toml, and `unknown_keys.py` finds
its misspelt keys. `host_references.py` fills in `${NAME}`, and `harborignore.py` applies .harborignore.
"""

"""This package converts other formats into Harbor tasks, for `lorimer tasks import`.

Start with `import_tasks` in `importing.py`. Each format is one module whose `list_entries` yields a source's
problems, as `base.py` describes. `git/` makes tasks from the commits of a repository instead.

`grader.py`, `swe/read_log.py` and the .sh and .awk files are copied into the imported tasks. Their bytes are
part of those tasks' digests, so even a change to a comment would make an import differ from an earlier one.
"""

"""This package makes tasks from a git history, for `lorimer tasks import git`.

A commit that changes both code and tests becomes a task: the agent gets the repository as it was before the
commit, and must make the commit's tests pass. `lorimer.tasks.importers.git` reads commits and writes task
folders. This package does the parts that need a sandbox or a model. Start with `miner.py`.
"""

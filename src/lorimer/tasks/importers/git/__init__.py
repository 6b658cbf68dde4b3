"""This package turns the commits of a git repository into tasks, for `lorimer tasks import git`.

Start with `fixes.py`, which finds the commits that change both code and tests, and `task.py`, which writes
one as a task folder. `instruction.py` words its instruction, and `environment.py` prepares where its tests
run. Nothing here runs a test: the miner in the `synthesis` package does that.
"""

"""This package imports the rows of SWE-bench, SWE-Gym, SWE-smith and SWE-rebench as tasks.

Start with `task.py`, which writes a row's task. `pull_requests.py` and `smith.py` work out a row's image and
test command. `read_log.py` is copied into each task, where it grades the log of the tests.
"""

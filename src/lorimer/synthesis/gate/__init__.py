"""The gate is the set of checks that a task must pass before it is trained or evaluated on.

It shows that the task can give an honest reward: doing nothing scores 0, the oracle scores 1 every time, a
corrupted solution fails, and the agent cannot read the solution or the hidden tests.

Start with `check.py`. It runs `static_checks.py`, which only reads the task's files, and then
`dynamic_checks.py`, which runs the task in sandboxes. docs/reference/tasks.md lists the checks for users.
"""

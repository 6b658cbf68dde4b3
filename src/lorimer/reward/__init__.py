"""This package scores an episode.

Start with source.py, which defines the protocol of a source of reward and the `Grade` that it returns. The
one source is verifier.py: the task's own tests. It takes an agent through a task's steps with steps.py, and
uses the checks in forgery/ to make sure that the reward was earned. results.py and workspace.py gather the
evidence that an episode keeps: each test's result, and the agent's diff.
"""

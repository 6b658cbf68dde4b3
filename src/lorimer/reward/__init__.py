"""This package scores an episode, first inside its sandbox and then outside it.

Inside, start with source.py, which defines the `Grade` of a task's own tests. verifier.py takes an agent
through a task's steps with steps.py, and uses the checks in forgery/ to make sure that the reward was earned.
results.py and workspace.py gather the evidence: each test's result, and the agent's diff.

Outside, start with scoring.py. It shows the finished episode (episode.py, conversation.py) to each scorer
(scorer.py), and combines their scores with the tests'. The scorers are in function/, matching/ and judge/.
checks.py finds mistakes before any episode runs, and identity.py tells one reward from another.
"""

"""This package shares a stage's gate checks and episodes with worker pods, which the stage starts itself.

Start with dispatcher.py, which gives each request to a free slot in the stage or in a worker. The requests
and replies pass through the store (messages.py). gate.py and episodes.py each hold both ends of one kind of
work, and worker_main.py is the program of a worker's pod. The rollout stage has workers of its own.
"""

"""The rollout-and-train loop, which is the same on a laptop and on a cluster.

rollout_loop.py runs a round's groups and stores them as batches, and the trainer learns from each batch in
the store. Start with rollout_loop.py. When the two sides are separate processes, weight_sync.py and peers.py
carry their messages through the store. limits.py and flat_rewards.py end training early.
"""

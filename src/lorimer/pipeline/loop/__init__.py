"""The rollout-and-train loop, which is the same on a laptop and on a cluster.

Start with rollout_loop.py, which runs a round's groups and stores them as batches, and train_loop.py, which
learns from each stored batch. weight_feed.py is the seam between a shared model and model servers. With
servers, weight_publisher.py sends them new weights, and weight_sync.py and peers.py carry the two sides'
messages through the store. replay.py handles a restart. limits.py and flat_rewards.py end training early.
"""

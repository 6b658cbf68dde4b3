"""This package finds tasks that are the same, so that a run trains on no held-out task and no duplicate.

Start with `corpus.py`, which indexes many tasks and picks the few pairs that are worth comparing.
`features.py` extracts what is compared, and `comparison.py` judges one pair. Texts are compared by their
shingles, which are hashes of each run of four words.
"""

"""This package gets tasks onto this machine, and keeps them in a run's store.

Start with `open_seed_tasks` in `seeds.py`, which turns the config's `tasks` into local folders, whether it
names a folder, a JSON Lines file, S3 or a git repository (`git.py`). `stored.py` saves tasks in a store, and
`legacy.py` loads those that release 0.1.0 saved.
"""

"""This package keeps an index of a run up to date while the run is being written.

`follower.py` repeats three things: it lists the store (`scanner.py`), parses the files that are new
(`files.py`) into the index (`index.py`), and adds their transcripts' words (`texts.py`, `words.py`).
"""

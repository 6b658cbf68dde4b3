"""This package exports the episodes of a run or an evaluation in formats that other tools read.

Start with `writing.py`. It reads the stored episodes with `episodes.py`, and writes them with `atif.py` or
`parquet.py`. `images.py` copies their images.
"""

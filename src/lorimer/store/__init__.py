"""This package stores a run, in a folder or under an S3 prefix. Stages exchange data only through it.

Start with `base.py`, the Store protocol, and `ledger.py`, which records what work is done so that a run can
resume. `locations.open_store` picks the implementation: `folder.py`, `s3.py`, or another package's.
`documents.py` stores small records as JSON, `batches/` stores episodes by column, and `images.py` their
images.
"""

"""This package holds what every other package uses. It imports none of them.

Start with `records.py`, the data that passes between stages, and `errors.py`, which decides what is retried.
`section.py` is the base of all settings, and `redaction.py` keeps secrets out of what is stored or shown.
"""

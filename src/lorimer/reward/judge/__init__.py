"""This package scores an episode by asking a language model how well it meets a rubric.

Start reading at `scorer.py`. It fills in the rubric (`rubric.py`), writes the transcript as data that fits
the model's context (`transcript.py`), and reads the verdict from the reply (`prompt.py`). `meter.py` counts
the tokens of a whole run, and `checks.py` finds wrong settings before any episode runs.
"""

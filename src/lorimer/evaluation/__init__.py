"""This package turns scored episodes into statistics. It runs no episodes and reads no files.

Start with `batch_scores.py` and `scored_checkpoint.py`, which hold the data. `intervals.py` has the
confidence intervals that everything else uses, and `rewards.py` applies them to a reward and its parts.
`analysis.py` describes one model across harnesses, with `effects.py` and `similarity.py`. `paired.py` and
`comparison.py` test whether models differ. The code that runs an evaluation's episodes is in
`lorimer.pipeline.evaluator`.
"""

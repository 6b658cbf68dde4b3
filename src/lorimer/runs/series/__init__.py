"""This package manages a series: runs that continue from one another, such as one every week.

Start with `state.py`, which holds the series' latest model and its champion. `earlier.py` picks the run that
a new one continues from. When that run ends, `judgement.py` compares its model with the champion,
`promotion.py` acts on the result, and `retention.py` prunes older runs.
"""

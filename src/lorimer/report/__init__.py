"""This package writes `report.html`, for a run or for the folder of an evaluation.

Start with `page.py`, which gathers the data and renders `templates/`. Each of the other modules prepares
the data for one part of the page. The parts that the reader can filter are drawn by `scripts/`.
"""

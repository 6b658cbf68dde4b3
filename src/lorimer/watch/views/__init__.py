"""This package turns the index into the page's views. Start with `pages.py`, which has a method for each.

The server renders a view as HTML, in which every value is escaped. The page's script only puts that in place,
and draws the transcripts.
"""

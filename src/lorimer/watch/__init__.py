"""This package serves the live page of `lorimer watch`. It only ever reads the run.

`reading/` follows the run's store, and keeps an index of its episodes in a temporary SQLite file. `views/`
turns that index into HTML. `server.py` joins the two, and is the place to start. The page's style, terms and
charts, and the view of one episode, are those of `lorimer.report`.
"""

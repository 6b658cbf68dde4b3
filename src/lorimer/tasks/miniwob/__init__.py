"""This package makes tasks from the pages of MiniWoB++, which the user's own copy supplies.

Start with `task.py`, which writes one task. `families.py` orders the pages that have oracles by depth.
`site.py` copies the files that a page needs, and adds `start.js` to it. `survey.py` opens pages in a sandbox,
where `survey.js` reads each one's instruction and solves it.
"""

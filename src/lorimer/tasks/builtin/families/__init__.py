"""This package holds the families of built-in tasks. `base.py` says what a family is.

Each family is a function that draws words and numbers from a seeded `ContentSampler`. The order of its draws
and every text that it writes decide the task's digest, so changing either gives stored runs other tasks.
"""

from lorimer.tasks.builtin.families import code, data, files, text

FAMILIES = {family.name: family for module in (files, text, data, code) for family in module.FAMILIES}

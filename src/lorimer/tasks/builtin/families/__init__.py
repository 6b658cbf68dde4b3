"""The built-in families of terminal work."""

from lorimer.tasks.builtin.families import code, data, files, text

FAMILIES = {family.name: family for module in (files, text, data, code) for family in module.FAMILIES}

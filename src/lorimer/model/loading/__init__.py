"""This package finds a model's files, and refuses a folder that would not load exactly as it was saved.

source.py finds or downloads the folder, without importing torch. layout.py checks its tensors against its
config, and knows their names on disk and in memory. The other modules are helpers for single files.
"""

"""What a run takes over from the run that `continue_from` names.

starting_point.py chooses the checkpoint, which newest_checkpoint.py finds. changes.py compares the two runs'
settings. parts.py keeps the earlier runs' curves, and pass_rates.py their tasks' pass rates.
pipeline/stages/inherit.py does the copying.
"""

"""What a run takes over from the run that `continue_from` names.

newest_checkpoint.py finds where the earlier run got to. changes.py compares the two runs' settings. parts.py
keeps the earlier runs' curves, for the report. pipeline/stages/inherit.py does the copying.
"""

"""This package saves what a trainer has learnt.

model_files.py writes a checkpoint: a model or a LoRA adapter that other programs can open. state.py saves
and loads the trainer's state, which also has the optimizer's moments, so that training resumes exactly.
"""

# A saved state is complete once it has this file. Stages that do not import torch look for it.
STATE_INDEX = "state.json"

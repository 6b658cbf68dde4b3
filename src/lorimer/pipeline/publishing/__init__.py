"""What the publish stage writes for the user.

output_files.py writes the model, the new tasks and the summary. model_card.py describes the model.
"""

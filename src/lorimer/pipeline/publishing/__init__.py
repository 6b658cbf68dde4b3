"""Writing what a run gives its user: the model, its card, the new tasks and the summary."""

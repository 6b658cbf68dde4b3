"""This benchmark times what a recording gateway adds to a model call, and tests Lorimer's under load."""

"""What a recording gateway adds to a model call, and how ours holds up under load."""

"""Tasks, which are Harbor folders: reading them, and making the built-in ones."""

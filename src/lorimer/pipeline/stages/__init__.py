"""The stages, one to a file. Each is a function of a run and a round."""

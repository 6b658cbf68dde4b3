"""The pipeline's stages, each a function of a run and a round."""

"""Other people's harnesses: how one is described, and installed."""

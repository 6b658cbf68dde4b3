"""Harnesses: our own agent loop, varied along factors, and recipes for other people's."""

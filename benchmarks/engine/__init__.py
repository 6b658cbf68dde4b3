"""Sampling multi-turn episodes that arrive over time, against transformers."""

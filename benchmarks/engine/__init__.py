"""This benchmark times the sampling of multi-turn episodes, against transformers."""

"""Choosing which tasks a run trains on, and which it holds out."""

"""Rewrites of any task that has an oracle, with no model."""

"""Rewriting tasks, and the gate that every task must pass."""

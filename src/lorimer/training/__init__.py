"""Turning episodes into weight updates."""

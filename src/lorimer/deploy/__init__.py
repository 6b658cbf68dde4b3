"""Handing a run, or a schedule, to an engine."""

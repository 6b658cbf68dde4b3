"""Runs that go on from one another, week after week."""

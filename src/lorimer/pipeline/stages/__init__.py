"""The stages, one to a file.

A stage is a function of a context and, within the rounds, of a round's number. Stages exchange data only
through the run's store, and one that is already done returns at once. runs/names.py declares their order.
"""

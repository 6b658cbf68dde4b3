"""Checking a config, and creating or resuming its run.

Start with opening.py, which both drivers use. request.py works out which run is asked for, and resuming.py
compares it with a stored one. series_lock.py lets only one run of a series go at a time.
"""

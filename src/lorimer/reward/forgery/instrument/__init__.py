"""Adding checkpoints to copies of a task's tests.

A checkpoint logs that a test, or a whole test script, began and how it ended. It lies in the test's own
source, so it holds whatever runs the test, and whatever that runner reports.
"""

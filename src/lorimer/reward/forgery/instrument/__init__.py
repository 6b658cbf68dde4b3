"""This package adds markers to copies of a task's tests.

A marker logs that a test, or a whole test script, began and how it ended. It lies in the test's own source,
so it works whatever runs the test, and whatever that runner reports. Start with files.py, which chooses the
module for a file's language. The three `runtime` files are copied into the sandbox, where markers call them.
"""

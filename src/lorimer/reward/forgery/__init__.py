"""This package checks that the reward which a task's tests gave was earned.

A policy in training will find any way to a reward, such as exiting early or editing a test. So the task's
oracle is run once, and what the tests did for it is kept as the task's baseline (baseline.py, measuring.py).
Every episode is compared with that baseline. Start with step_grader.py, which applies the four checks:

- Markers are added to copies of the tests, and log that each test began and how it ended (instrument/,
  markers.py).
- The tests write their reward under a private name that is new each time (overlay.py).
- Visible tests that the agent has edited are put back (visible_tests.py).
- A scan notices changes to the programs and hooks that the tests run with (tampering.py).

monitored_step.py does the work in the sandbox. docs/reference/isolation.md lists what remains possible.
"""

"""The pipeline: its stages, the rollout-and-train loop, and what starts, drives and recovers a run.

Start with drivers/sequence.py, which runs the stages of stages/ in order. A run is first checked and opened
by startup/, and each stage is then given a context from context/. loop/ is the inner loop of a round.
launch/ starts the trainer, episodes/ plans which episodes to run, task_pool/ builds the first pool of tasks,
publishing/ writes the results, and recovery/ handles faults.
"""

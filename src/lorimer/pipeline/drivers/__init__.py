"""The two ways to run the stages.

whole_run.py runs them all in this process (`lorimer run`). single_stage.py runs one in a container
(`lorimer stage`), for an orchestrator. Both find each stage's function in sequence.py.
"""

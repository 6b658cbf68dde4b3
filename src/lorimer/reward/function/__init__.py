"""This package runs a user's reward function.

code.py gathers the function's file with all that must travel with it. scorer.py shares the calls among worker
processes, and retries them. process.py is Lorimer's side of one such process, and worker.py is its program.
returned.py checks what the function returns.
"""

"""What a run keeps in its store, and how to read it.

Start with run.py, whose `Run` opens a stored run. names.py declares the stages, graph.py turns them into one
run's units of work, and outputs.py defines the documents that they write. own_files.py protects whatever a
user has put in the folder. series/ links runs from week to week, and tracking/ mirrors a run to MLflow.
"""

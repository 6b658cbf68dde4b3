"""Mirroring a run to MLflow. The store is the record, so MLflow may fall behind and never holds up training.

Stages call sync.py. It uses run_log.py, which works out what MLflow lacks and logs it. artifacts.py uploads
files and registers the model, which model_format.py describes for MLflow. client.py and database.py deal with
MLflow's client and with its SQLite file.
"""

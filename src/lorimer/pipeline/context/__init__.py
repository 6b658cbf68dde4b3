"""What a stage works with: the run, its checkpoints, an engine to sample from, and a place for sandboxes.

`build_context` in run_context.py makes the two choices that separate a laptop from a cluster, once. The
platform (platforms.py) says where sandboxes and servers run. The engine (engines.py, model_servers.py) says
whether tokens come from a model in this process or from model servers. Only the code that starts a trainer,
or decides on retries, asks which engine it is.
"""

"""The model server, `lorimer engine`, samples tokens over HTTP and accepts new weights while it runs.

Start reading at `app.py`, which holds its routes. A backend does the sampling: `vllm_backend.py`, with
`vllm_process.py`, or `embedded_backend.py`. `local.py` starts servers on this machine, and `lease.py` makes a
run's own servers stop when the run does.
"""

"""This package rewrites tasks with a language model.

`writer.py` has the loop: build a prompt (`prompts.py`), call the model (`client.py`), turn its reply into
files (`replies.py`), and ask again with the gate's objections. `backends.py` connects to the model, which is
either at an endpoint or the policy itself.
"""

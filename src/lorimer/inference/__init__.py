"""This package holds the engines, which take token ids and return sampled token ids with their logprobs.

Start reading at `engine.py`, the protocol. `embedded/` samples from a transformers model in this process, and
`remote.py` from a model server over HTTP. `server/` is that model server, on top of vLLM or the embedded
engine. `weight_sync.py` is the client that gives a model server new weights.
"""

"""The embedded engine samples from a transformers model in this process, on a CPU or a GPU.

Start reading at `engine.py`, which queues requests. `scheduler.py` chooses what each forward pass computes,
and `sampling.py` draws the next tokens from its logits.
"""

"""This package loads the model that is trained and sampled from. Start with policy.py.

loading/ finds a model's files and checks them. attention/ lets a model attend over a prefix tree, so that
shared tokens are computed once. architecture.py finds a model's layers and experts, and routers.py records
and replays the choice of experts. adapters.py handles LoRA, and tokenizer.py loads the tokenizer.
rope_scaling.py lengthens a context, and linear_attention.py chooses the kernel for Qwen3.5's recurrent
layers. images/ lets a vision model read images. token_tree.py and thread.py serve the embedded engine.
"""

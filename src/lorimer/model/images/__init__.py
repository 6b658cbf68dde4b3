"""This package lets a model read images. Start with processor.py.

processor.py turns an image into placeholder tokens and pixel tensors, for each family of models. inputs.py
says which nodes of a forward pass stand for which image, and gives them their positions. encoder.py runs the
vision encoder, and puts its output in place of those nodes' embeddings.
"""

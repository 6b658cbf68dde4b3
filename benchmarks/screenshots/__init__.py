"""This benchmark times an update on episodes of ten screenshots, as a tree and as one sample a call."""

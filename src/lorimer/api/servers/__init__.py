"""This package runs the two servers that users can start by themselves.

`gateway.py` serves the chat APIs, for `lorimer serve`. `engine.py` serves token ids, for `lorimer engine`.
"""

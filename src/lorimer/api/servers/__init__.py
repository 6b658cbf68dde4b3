"""This package runs the servers that users can start by themselves.

`gateway.py` serves the chat APIs, for `lorimer serve`. `engine.py` serves token ids, for `lorimer engine`.
`watch.py` serves the live page of a run, for `lorimer watch`.
"""

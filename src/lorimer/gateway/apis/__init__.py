"""The wire APIs that harnesses speak, each translated to and from the gateway's conversation types.

Each API is one file that implements `base.WireApi`: its routes, where its key is found, its requests and
responses, its streams and its errors. To add an API, write its file and list it in `registry.py`. Start
reading at `base.py`, and take `chat.py` as the example.
"""

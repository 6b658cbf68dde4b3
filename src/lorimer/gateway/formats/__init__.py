"""These modules parse and write the text in which models make tool calls and reason.

`replies.py` splits a reply into reasoning, text and calls. It finds the calls with a tool format from
`native.py` or `fenced.py`. gpt-oss structures its whole reply differently, so `harmony.py` does both jobs for
it. `values.py` and `schemas.py` decide the type of an argument that a format leaves unquoted.

Nothing that a model writes is an error here: a malformed call stays in the reply as text.
"""

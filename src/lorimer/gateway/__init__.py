"""The gateway answers every model call of an episode, and records the tokens for training.

A call arrives over HTTP at `router.py`, where one of the wire APIs in `apis/` translates it to the types in
`conversation.py`. A white-box harness builds those types directly. `gateway.py` then finds the earlier call
that this one extends (`history.py`), tokenises what is new (`template.py`), has an engine sample the reply,
and parses the reply's tool calls (`formats/`). Start reading at `gateway.py`.

`relay.py` and `external.py` pass calls on to someone else's model instead, and `metered.py` keeps such calls
within rate limits and a budget. `server.py` holds the routes of `lorimer serve`.
"""

"""A writer rewrites a task to make it harder, easier or different, as the curriculum has planned.

Start with `base.py`, which defines the `Writer` protocol. `rewriter.py` runs a writer on a list of orders and
puts its drafts through the gate, and `dispatch.py` picks the writer that the settings name. Lorimer's own
writers are `model/` (a language model), `model_free/` (rules that work on any task with an oracle) and
`built_in.py` (for generated tasks).
"""

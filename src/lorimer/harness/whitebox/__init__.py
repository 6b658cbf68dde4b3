"""This package holds the white-box harnesses: Lorimer's own agent loop, varied along five factors.

The design follows Harness Scaling (arXiv 2610.29458). `space.py` turns a name like S0T1O2C0W1 into the
`AgentOptions` of `options.py`. `agent.py` runs the loop with those options and with the tools in `tools.py`.
Start there. `space_file.py` reads a user's own levels, `selection.py` picks a balanced set of harnesses, and
`preview.py` shows what a model would be sent.
"""

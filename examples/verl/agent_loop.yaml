# The dataset's rows ask for the entry called lorimer. docs/reference/verl.md explains the keys.
- name: lorimer
  _target_: lorimer.verl.AgentLoop
  episode:
    max_turns: 12
    reply_tokens: 1024
    concurrency: 64
  sandbox:
    command_seconds: 30

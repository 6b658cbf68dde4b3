"""The most that a user's files may hold. docs/limits.md states each."""

SETTINGS_BYTES = 1 << 20  # TOML, YAML, a Dockerfile, an instruction
TEXT_BYTES = 32 << 20  # a script, a table, a line that makes a task
ROW_BYTES = 512 << 20  # a benchmark's problem, with its test cases
WHOLE_FILE_BYTES = 1 << 30  # what is held in memory to be hashed, unpacked or sent on

NESTING = 64  # of values, and of folders
GZIP_RATIO = 200

# Beyond these a task is not read at all. The gate asks more of one that is to be trained on.
TASK_ENTRIES, TASK_BYTES = 200_000, 32 << 30
GATE_FILES, GATE_MEGABYTES = 20_000, 1024
TASK_STEPS = 200

COUNT = 1_000_000  # of tasks, rows, episodes or turns
ROUNDS = 1000
AT_ONCE = 100_000
TOKENS = 100_000_000
ATTEMPTS = 10**12  # in a table of pass rates

"""This module sets upper limits on a user's files and settings. docs/reference/limits.md lists them."""

SETTINGS_BYTES = 1 << 20  # TOML, YAML, a Dockerfile, an instruction
TEXT_BYTES = 32 << 20  # a script, a table, a line that makes a task
ROW_BYTES = 512 << 20  # a benchmark's problem, with its test cases
WHOLE_FILE_BYTES = 1 << 30  # what is held in memory to be hashed, unpacked or sent on
REWARD_BYTES = 256 << 20  # a reward function with its modules and data
REWARD_FILES = 2000

NESTING = 64  # of values, and of folders
GZIP_RATIO = 200  # unpacked size over packed size
PARQUET_RATIO = 1000
PARQUET_MEMORY_BYTES = 8 << 30
APPS_DIGITS = 1_000_000  # the time to parse a number grows with the square of its length

# A task that exceeds TASK_* is not read at all. The gate's limits, for tasks to train on, are stricter.
TASK_ENTRIES = 200_000
TASK_BYTES = 32 << 30
GATE_FILES = 20_000
GATE_MEGABYTES = 1024
TASK_STEPS = 200
# Each wildcard and rule is matched against the name of every file.
COPY_WILDCARDS = 200
IGNORE_RULES = 2000

# These limit a git repository or an S3 folder that tasks are fetched from.
FETCHED_FILES = 5_000_000
FETCHED_BYTES = 64 << 30

COUNT = 1_000_000  # of tasks, rows, episodes or turns
ROUNDS = 1000
CONCURRENCY = 100_000
TOKENS = 100_000_000
ATTEMPTS = 10**12  # in a table of pass rates

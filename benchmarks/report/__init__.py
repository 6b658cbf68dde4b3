"""This benchmark measures how long a large run's report takes to build, and how large it is."""

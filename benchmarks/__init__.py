"""These benchmarks time Lorimer, mostly against other tools. `make bench NAME=...` runs one of them."""

"""Speed against peers. `make bench NAME=...` runs one."""

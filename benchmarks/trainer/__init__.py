"""One update on recorded multi-turn groups, against TRL."""

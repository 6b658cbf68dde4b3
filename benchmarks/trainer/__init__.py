"""This benchmark times one update on recorded multi-turn groups, against TRL."""

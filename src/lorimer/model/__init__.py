"""Loading a causal language model and running it over a prefix tree."""

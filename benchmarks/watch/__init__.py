"""This benchmark times `lorimer watch` on large runs."""

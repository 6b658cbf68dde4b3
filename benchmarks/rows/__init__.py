"""This benchmark times the handling of a large file of rows."""

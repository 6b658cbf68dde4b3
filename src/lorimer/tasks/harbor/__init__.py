"""Reading a Harbor task folder."""

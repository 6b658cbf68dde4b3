"""How a model writes tool calls. Nothing that a model writes is an error here."""

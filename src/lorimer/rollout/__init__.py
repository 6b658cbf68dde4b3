"""Playing tasks under harnesses to get scored episodes."""

"""What scored episodes say: rates, effects, similarity and paired tests, with tasks as the unit."""

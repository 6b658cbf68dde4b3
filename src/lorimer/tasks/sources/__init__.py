"""Where tasks come from and are stored."""

"""The whole config, which is made of each package's own settings, with its loading and its schema."""

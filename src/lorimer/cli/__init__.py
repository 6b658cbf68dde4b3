"""The lorimer command. Commands import what they need when called, so that --help loads no torch."""

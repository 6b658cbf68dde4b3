"""This package has one module for each command, named after it.

Each module's `register` declares the command's arguments and the function that handles them. Every one of
these modules is imported to build the parser, so a handler imports the API inside its own body. That keeps
`--help` instant, and keeps torch out of the commands that do not need it.
"""

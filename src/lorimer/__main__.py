"""This module makes `python -m lorimer` do the same as the `lorimer` command."""

import sys

from lorimer.cli.main import main

sys.exit(main())

import sys

from lorimer.cli.main import main

sys.exit(main())

"""One of a trainer's further pods: `python -m lorimer.training.pod BRIEF PLACE`, in an Indexed Job."""

import os
import sys

from lorimer.cluster.mounts import load_mounted_variables
from lorimer.errors import LorimerError
from lorimer.redaction import redact
from lorimer.training.brief import Brief
from lorimer.training.crew import Crew, Place


def main() -> int:
    load_mounted_variables()
    brief, place = Brief.model_validate_json(sys.argv[1]), Place.model_validate_json(sys.argv[2])
    pod = 1 + int(os.environ["JOB_COMPLETION_INDEX"])  # the stage's own is the first
    try:
        with Crew(
            brief.fetched(), place.model_copy(update={"rank": pod * brief.settings.ranks_per_pod}), {}
        ) as crew:
            crew.join()
    except LorimerError as error:
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())

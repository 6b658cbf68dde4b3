"""Give SCIP the paper's formulation, variable for variable. Usage: FILE SELECT SKILL=COUNT..."""

import csv
import json
import math
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from pyscipopt import Model, quicksum

_SHIFTS = [delta * gamma for delta in (-0.25, 0.25, 0) for gamma in (1, 0.65)]


def main(file: str, select: str, *targets: str) -> None:
    started = time.perf_counter()
    model = Model()
    model.hideOutput()
    picks = []
    uses: dict[str, list[Any]] = defaultdict(list)
    with Path(file).open(newline="") as table:
        for row in csv.DictReader(table):
            options = []
            for shift in _SHIFTS:
                rate = min(max(int(row["passes"]) / int(row["attempts"]) + shift, 0), 1)
                pick = model.addVar(vtype="B", obj=math.exp(-((rate - 0.5) ** 2) / 0.08))
                options.append(pick)
                for skill in row["skills"].split():
                    use = model.addVar(vtype="B")
                    uses[skill].append(use)
                    model.addCons(use == pick)
            model.addCons(quicksum(options) <= 1)
            picks += options
    model.addCons(quicksum(picks) == int(select))
    for skill, _, count in (target.partition("=") for target in targets):
        model.addCons(quicksum(uses[skill]) + model.addVar(ub=0.2, obj=-0.25) >= int(count))
    model.setMaximize()
    built = time.perf_counter()
    model.optimize()
    facts = {"objective": model.getObjVal(), "status": model.getStatus(), "version": model.version()}
    print(json.dumps(facts | {"building_s": built - started, "solving_s": time.perf_counter() - built}))


if __name__ == "__main__":
    main(*sys.argv[1:])

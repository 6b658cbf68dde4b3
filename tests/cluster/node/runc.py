#!/usr/bin/python3 -IS
"""Run runc without cgroups, which this node may not make. Only containerd 1 has a setting for that."""

import json
import os
import sys
from pathlib import Path

if "create" in sys.argv:
    file = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    spec = json.loads(file.read_text())
    spec["linux"].pop("cgroupsPath", None)
    spec["linux"].pop("resources", None)
    file.write_text(json.dumps(spec))
os.execv("/usr/sbin/runc", ["runc", *sys.argv[1:]])

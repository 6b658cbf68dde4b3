#!/bin/bash
# Fetch MiniWoB's pages, and build their tasks' image in DIR/layers. Usage: miniwob.sh DIR
# The cluster's network has no route out, so the image is built here, under the tag that Lorimer looks for.
set -euo pipefail
dir=$(realpath "${1:?usage: miniwob.sh DIR}")
cd "$(dirname "$0")/../../.."
buildah=(buildah --root "$dir/layers" --runroot "$dir/layers-run" --storage-driver overlay)
mkdir -p "$dir/miniwob/context"

compgen -G "$dir/miniwob/*.whl" >/dev/null ||
  .venv/bin/python -m pip download --quiet --no-deps --dest "$dir/miniwob" miniwob==1.1.0

image=$(.venv/bin/python -c "from pathlib import Path
from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.miniwob.task import DOCKERFILE
context = Path('$dir/miniwob/context')
plan = plan_build(DOCKERFILE, context, [])
(context / 'Dockerfile').write_text(plan.built)
print(f'localhost/lorimer-task:{plan.digest}')")
"${buildah[@]}" tag docker.io/library/debian:bookworm docker.io/library/debian:bookworm-slim
"${buildah[@]}" inspect --type image "$image" >/dev/null 2>&1 ||
  "${buildah[@]}" build --quiet --isolation chroot --pull-never --tag "$image" "$dir/miniwob/context" >/dev/null
echo "$image" >"$dir/miniwob/image"

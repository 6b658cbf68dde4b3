"""Build Lorimer's images and push them. `make images REGISTRY=...` runs this."""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lorimer.cluster.images import DEFAULT_IMAGE, gpu_image, harness_image
from lorimer.core.errors import LorimerError
from lorimer.harness.names import load_recipes
from lorimer.harness.recipes.install import fetch_wheel
from lorimer.harness.recipes.recipe import Wheel

_ROOT = Path(__file__).parent.parent
# Its Dockerfile, build arguments and wheels.
_Image = tuple[str, dict[str, str], list[Wheel]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry", help="like registry.example.com/team")
    parser.add_argument("--harness", nargs="*", default=["claude-code", "codex", "openclaw"])
    parser.add_argument("--no-cuda", action="store_true")
    parser.add_argument("--no-push", action="store_true")
    parser.add_argument("--builder", help="default: the first of docker, podman and buildah that is here")
    parser.add_argument("--build-options", default="", help="more words for each build")
    arguments = parser.parse_args()
    builder = shlex.split(
        arguments.builder or next(filter(shutil.which, ("docker", "podman", "buildah")), "")
    )
    if not builder:
        sys.exit("Building images needs docker, podman or buildah.")
    for tag, (file, variables, wheels) in _images(arguments).items():
        options = [word for pair in variables.items() for word in ("--build-arg", "=".join(pair))]
        options += [
            *shlex.split(arguments.build_options),
            "--file",
            f"images/{file}.Dockerfile",
            "--tag",
            tag,
        ]
        with tempfile.TemporaryDirectory() as context:
            Path(context, "README").touch()  # COPY refuses an empty folder
            for wheel in wheels:
                fetch_wheel(wheel, Path(context))
            _run(*builder, "build", *options, context if file == "harness" else ".")
        if not arguments.no_push:
            _run(*builder, "push", tag)
        print(tag, flush=True)


def _images(arguments: argparse.Namespace) -> dict[str, _Image]:
    stage = f"{arguments.registry.rstrip('/')}/{DEFAULT_IMAGE}"
    images: dict[str, _Image] = {stage: ("cpu", {}, [])}
    if not arguments.no_cuda:
        images[gpu_image(stage)] = ("cuda", {}, [])
    for recipe in load_recipes(arguments.harness).values():
        if recipe.install.packages:
            variables = {
                "STAGE_IMAGE": stage,
                "INSTALL": recipe.install.portable().model_dump_json(exclude_defaults=True),
            }
            images[harness_image(stage, recipe.install.digest)] = (
                "harness",
                variables,
                recipe.install.wheels,
            )
    return images


def _run(*command: str) -> None:
    if subprocess.run(command, cwd=_ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"This failed: {shlex.join(command)}")


if __name__ == "__main__":
    try:
        main()
    except LorimerError as error:
        sys.exit(str(error))

"""Build Lorimer's images and push them. `make images REGISTRY=...` runs this."""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.cluster.images import DEFAULT_IMAGE, name_gpu_image, name_harness_image
from lorimer.core.errors import LorimerError
from lorimer.harness.names import load_recipes
from lorimer.harness.recipes.install import Wheel, fetch_wheel
from lorimer.harness.recipes.recipe_file import BUILT_IN

_ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class _Image:
    """An _Image is built from images/KIND.Dockerfile."""

    kind: str
    tag: str
    build_arguments: dict[str, str] = field(default_factory=dict)
    wheels: list[Wheel] = field(default_factory=list)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("registry", help="like registry.example.com/team")
    parser.add_argument("--harness", nargs="*", default=list(BUILT_IN))
    cuda = parser.add_mutually_exclusive_group()
    cuda.add_argument("--no-cuda", action="store_true")
    cuda.add_argument("--only-cuda", action="store_true")
    parser.add_argument("--no-push", action="store_true")
    parser.add_argument(
        "--builder", help="default: the first of docker, podman and buildah that is installed"
    )
    parser.add_argument("--build-options", default="", help="extra options for each build")
    arguments = parser.parse_args()

    installed_builder = next(filter(shutil.which, ("docker", "podman", "buildah")), "")
    builder = shlex.split(arguments.builder or installed_builder)
    if not builder:
        sys.exit("Building images needs docker, podman or buildah.")

    for image in _list_images(arguments):
        _build(image, builder, shlex.split(arguments.build_options))
        if not arguments.no_push:
            _run(*builder, "push", image.tag)
        print(image.tag, flush=True)


def _list_images(arguments: argparse.Namespace) -> list[_Image]:
    stage_tag = f"{arguments.registry.rstrip('/')}/{DEFAULT_IMAGE}"
    cuda_image = _Image("cuda", name_gpu_image(stage_tag))
    if arguments.only_cuda:
        return [cuda_image]
    images = [_Image("cpu", stage_tag)]
    if not arguments.no_cuda:
        images.append(cuda_image)

    # Recipes that install the same programs share an image.
    installs = {recipe.install.digest: recipe.install for recipe in load_recipes(arguments.harness).values()}
    for digest, install in installs.items():
        if install.packages:
            build_arguments = {
                "STAGE_IMAGE": stage_tag,
                "INSTALL": install.portable().model_dump_json(exclude_defaults=True),
            }
            images.append(
                _Image("harness", name_harness_image(stage_tag, digest), build_arguments, install.wheels)
            )
    return images


def _build(image: _Image, builder: list[str], extra_options: list[str]) -> None:
    options = []
    for name, value in image.build_arguments.items():
        options += ["--build-arg", f"{name}={value}"]
    options += [*extra_options, "--file", f"images/{image.kind}.Dockerfile", "--tag", image.tag]

    # A harness's build context holds only its wheels. The other images are built from the repository.
    with tempfile.TemporaryDirectory() as wheels_folder:
        Path(wheels_folder, "README").touch()  # COPY refuses an empty folder
        for wheel in image.wheels:
            fetch_wheel(wheel, Path(wheels_folder))
        _run(*builder, "build", *options, wheels_folder if image.kind == "harness" else ".")


def _run(*command: str) -> None:
    if subprocess.run(command, cwd=_ROOT, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"This failed: {shlex.join(command)}")


if __name__ == "__main__":
    try:
        main()
    except LorimerError as error:
        sys.exit(str(error))

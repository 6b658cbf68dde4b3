"""This module derives the names of Lorimer's images from that of the CPU stage image."""

import re
from importlib.metadata import version

DEFAULT_IMAGE = f"lorimer:{version('lorimer')}"
_IMAGE_NAME = re.compile(r"(?P<repository>.+?)(?::(?P<tag>[^:/@]+))?(?:@.+)?")


def name_gpu_image(stage_image: str) -> str:
    """Return the name of the image with CUDA and vLLM."""
    repository, tag = _split_image_name(stage_image)
    return f"{repository}:{tag.removesuffix('-cuda')}-cuda"


def name_harness_image(stage_image: str, digest: str) -> str:
    """Return the name of the image with a harness's programs.

    The tag is the digest of what the recipe installs, so a recipe never gets another version's programs.
    """
    repository, _ = _split_image_name(stage_image)
    return f"{repository}-harness:{digest}"


def has_moving_tag(image: str) -> bool:
    """Tell whether Kubernetes pulls an image anew for each pod: it has no digest, and its tag is latest."""
    name = image.rpartition("/")[2]
    return "@" not in name and name.partition(":")[2] in ("", "latest")


def _split_image_name(image: str) -> tuple[str, str]:
    """Return an image's repository and tag. The tag defaults to Lorimer's version."""
    match = _IMAGE_NAME.fullmatch(image)
    if match is None:
        return image, ""
    return match["repository"], match["tag"] or version("lorimer")

"""The names of Lorimer's images. All follow from that of the CPU stage image."""

import re
from importlib.metadata import version

DEFAULT_IMAGE = f"lorimer:{version('lorimer')}"
_REFERENCE = re.compile(r"(?P<repository>.+?)(?::(?P<tag>[^:/@]+))?(?:@.+)?")


def gpu_image(stage_image: str) -> str:
    repository, tag = _parts(stage_image)
    return f"{repository}:{tag.removesuffix('-cuda')}-cuda"


def harness_image(stage_image: str, digest: str) -> str:
    """Tagged by content, so a recipe never meets the programs of another version."""
    return f"{_parts(stage_image)[0]}-harness:{digest}"


def _parts(image: str) -> tuple[str, str]:
    found = _REFERENCE.fullmatch(image)
    return (found["repository"], found["tag"] or version("lorimer")) if found else (image, "")

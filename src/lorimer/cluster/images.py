"""The names of Lorimer's images. All follow from that of the CPU stage image."""

import hashlib
import re
from importlib.metadata import version

from lorimer.harness.recipes.recipe import Install

DEFAULT_IMAGE = f"lorimer:{version('lorimer')}"
_REFERENCE = re.compile(r"(?P<repository>.+?)(?::(?P<tag>[^:/@]+))?(?:@.+)?")


def gpu_image(stage_image: str) -> str:
    repository, tag = _parts(stage_image)
    return f"{repository}:{tag.removesuffix('-cuda')}-cuda"


def harness_image(stage_image: str, install: Install) -> str:
    """Tagged by content, so a recipe never meets the programs of another version."""
    digest = hashlib.sha256(install.portable().model_dump_json(exclude_defaults=True).encode()).hexdigest()
    return f"{_parts(stage_image)[0]}-harness:{digest[:16]}"


def _parts(image: str) -> tuple[str, str]:
    found = _REFERENCE.fullmatch(image)
    return (found["repository"], found["tag"] or version("lorimer")) if found else (image, "")

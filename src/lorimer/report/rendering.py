"""This module provides the templates, filters and scripts that pages are built from."""

import base64
import hashlib
import re
from collections.abc import Iterable
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.ext import Extension

from lorimer.core.wording import format_count, format_list
from lorimer.evaluation import formatting
from lorimer.report import axes, glossary


class _Unindent(Extension):
    """This leaves a template's indentation out of the page, where a table would repeat it in every row."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        return re.sub(r"(?m)^ +", "", source)


def create_environment() -> Environment:
    """Return an environment that loads the report's templates, and escapes every value."""
    environment = Environment(
        loader=PackageLoader("lorimer.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        extensions=[_Unindent],
    )
    environment.filters |= {
        "format_count": format_count,
        "format_list": format_list,
        "number": "{:,}".format,
        "percent": "{:.0%}".format,
        "format_score": formatting.format_score,
        "format_value": formatting.format_value,
        "format_rate": formatting.format_rate,
        "format_change": formatting.format_change,
        "format_mean": formatting.format_mean,
        "format_duration": formatting.format_duration,
        "describe_paired_test": formatting.describe_paired_test,
        "describe_reliability": formatting.describe_reliability,
        "explain_checkpoint": glossary.explain_checkpoint,
        "explain_method": glossary.explain_method,
        "explain_harness": glossary.explain_harness,
        "explained_as": glossary.render_term,
    }
    environment.globals |= {
        "term": glossary.render_glossary_term,
        "find_axis": axes.find_axis,
        "round_up": axes.round_up,
    }
    environment.tests["reliable"] = formatting.is_reliable
    return environment


def join_scripts(names: Iterable[str]) -> str:
    """Join files of `scripts/` into one script, in the order given."""
    folder = files("lorimer.report") / "scripts"
    return "\n".join((folder / f"{name}.js").read_text(encoding="utf-8") for name in names)


def compute_script_digest(script: str) -> str:
    """Return the digest by which a page's content security policy allows this script and no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()

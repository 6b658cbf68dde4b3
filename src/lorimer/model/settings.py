"""This module holds the types that settings use to describe a model. It does not import torch."""

from typing import Literal

Precision = Literal["float32", "bfloat16"]

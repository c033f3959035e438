"""Keeps a released import path working after its module has moved."""

import importlib
from collections.abc import Callable
from typing import Any


def forward_to(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the old module. It imports on first use, so the new home may be a later part."""
    return lambda name: getattr(importlib.import_module(module), name)

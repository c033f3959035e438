"""Checks a machine."""

from gptjax.research.check.checks import check

__all__ = ["check"]

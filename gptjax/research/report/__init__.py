"""Compares runs."""

from gptjax.research.report.tables import Report

__all__ = ["Report"]

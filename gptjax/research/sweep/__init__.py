"""Trains a grid of runs."""

from gptjax.research.sweep.grid import SweepRun

__all__ = ["SweepRun"]

"""Fits scaling laws."""

from gptjax.research.scaling.law import ScalingLaw

__all__ = ["ScalingLaw"]

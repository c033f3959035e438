"""What a run will cost."""

from gptjax.research.plan.plan import Plan

__all__ = ["Plan"]

"""What a run will cost."""

from gptjax.research.plan.costs import Plan

__all__ = ["Plan"]

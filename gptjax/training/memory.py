"""A released import path, which leads to the module's present home."""

from gptjax.system.moved import forward_to

__getattr__ = forward_to("gptjax.run.memory")

"""Most tests run a small model for a moment, and spend their time compiling it."""

import os
from importlib import metadata


def fast_flags():
    """XLA_FLAGS that change only the last stage of compiling, which makes the machine code, and cut its time."""
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if metadata.version("jaxlib").startswith("0.10."):  # It still has the older code generator, which is twice as fast.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join([*os.environ.get("XLA_FLAGS", "").split(), *flags])

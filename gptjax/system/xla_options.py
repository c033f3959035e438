"""The options of XLA that single programs are compiled with. XLA promises nothing about their names."""

from typing import Any

from gptjax.system import gpu_compiler

# The usual order keeps more arrays alive at once. A train step is then a tenth slower, and inference first converts
# every int8 or bfloat16 matrix to float32, and so holds them all.
_LEAN = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_PASSES_OFF = (
    "tree_reduction_rewriter",  # It would write out every product before adding any.
    "cse_barrier_expander",  # Barriers stay, so that the work around a product is not redone for each weight.
    "small-while-loop-hoisting",  # JAX 0.12 takes the decoding loop for small, and runs it on one thread.
    "while-loop-invariant-code-motion",  # It would keep a float32 copy of int8 weights.
)
_ONE_ROW = {
    "xla_disable_hlo_passes": ",".join(_PASSES_OFF),
    "xla_cpu_experimental_ynn_fusion_type": "",  # That library repacks a matrix for each product.
    "xla_cpu_prefer_vector_width": 512,
}
_LIBRARY_FOR_PRODUCTS_ONLY = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
CPU_INFERENCE: dict[str, dict[str, Any]] = {
    "one row": _ONE_ROW,
    "a few rows": _ONE_ROW | _LIBRARY_FOR_PRODUCTS_ONLY | _LEAN,
    "many rows": _LEAN,
}
# Metadata that has a CPU compile a loop of small steps into one native function, rather than dispatch each step.
ONE_KERNEL = {"xla_cpu_small_call": "true", "inlineable": "false"}


def for_training(platform: str, deterministic: bool) -> dict[str, Any]:
    if platform != "gpu":
        return _LEAN if platform == "cpu" else {}
    return gpu_compiler.missing_flags() | ({"xla_gpu_deterministic_ops": True} if deterministic else {})

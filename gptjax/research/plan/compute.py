"""Predicts how long a step takes on a CPU."""

import jax

from gptjax.model import Params, count_parameters
from gptjax.ops.orthogonalize import ROUNDS
from gptjax.run.blueprint import Blueprint
from gptjax.run.memory import scored_keys

# What each thing costs a CPU, in the FLOPs that `matmul_rate` gets through in the same time. These are fitted to
# steps on one machine; experiments/benchmarks/predicted_time.py shows how they do on another.
_CPU_COSTS = {"dense": 1.2, "attention": 2.0, "activations": 900.0, "parameters": 400.0, "layers": 5e8}


def cpu_work(blueprint: Blueprint, remat: str) -> dict[str, float]:
    """The amounts in a step of each thing that a CPU spends time on."""
    config = blueprint.config
    c, T, tokens = config.model, config.sequence_length, config.tokens_per_step
    scores = blueprint.model.attentions() * c.num_heads * scored_keys(c, T, config.train.attention_block)
    again = 4 / 3 if remat == "full" else 1
    muon = (config.optimizer.name == "muon") * _muon_flops(blueprint.trained)
    return {
        "dense": blueprint.product_flops * tokens * again + muon,
        "attention": (12 if blueprint.goes_back_through_blocks else 4) * c.head_width * scores * tokens * again,
        "activations": (c.num_layers * (4 * c.d_model + c.mlp_width) + scores + c.vocabulary) * tokens,
        "parameters": count_parameters(blueprint.trained),
        "layers": c.num_layers,
    }


def _muon_flops(specs: Params) -> float:
    """Each round takes two products with the matrix, and one of its smaller Gram matrix with itself."""
    matrices = [(spec.size, *sorted(spec.shape[-2:])) for spec in jax.tree.leaves(specs) if spec.role == "matrix"]
    return sum(ROUNDS * size * short * (4 + 2 * short / long) for size, short, long in matrices)


def cpu_step_work(blueprint: Blueprint, remat: str) -> float:
    """Over the `matmul_rate`, this gives a step's seconds."""
    return sum(_CPU_COSTS[name] * amount for name, amount in cpu_work(blueprint, remat).items())

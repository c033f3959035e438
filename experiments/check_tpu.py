"""Compiles the real train step with the real TPU compiler, on a machine that has no TPU. It needs `jax[tpu]`.

Each program must hold the splash kernel and fit the chip, the state on a device must fall in proportion to the
devices that share it, and `plan`'s estimate must be within 15% of the compiler's account.
"""

import argparse
import os
import sys
import time

import gptjax
from gptjax.run.memory import compiled_memory

GIB = 2**30
MEMORY = {"v4": 32 * GIB, "v5e": 16 * GIB, "v5p": 96 * GIB, "v6e": 32 * GIB}

LLAMA = {"model.norm": "rmsnorm", "model.positions": "rope", "model.mlp": "swiglu", "train.dtype": "bfloat16"}
LLAMA |= {"model.attention_out_bias": False, "model.mlp_bias": False}
WIDE = {"model.num_layers": 16, "model.d_model": 2048, "model.num_heads": 16, "model.context_length": 2048}
# Llama 2's 7B shape (Touvron et al., 2023).
DEEP = {"model.num_layers": 32, "model.d_model": 4096, "model.num_heads": 32, "model.d_ff": 11_008}
MODELS = {
    "125m": ("125m", {}),
    "gpt2": ("gpt2", {}),
    "gpt3": ("gpt3", {}),
    "1B": ("125m", WIDE | {"train.dtype": "bfloat16"}),
    "1B-gqa": ("125m", WIDE | LLAMA | {"model.num_kv_heads": 4}),
    "7B": ("125m", DEEP | LLAMA | {"model.context_length": 4096}),
}
CASES = [
    ("gpt2", "v4-8", {"train.remat": "matmuls"}),
    ("gpt2", "v5e-8", {}),
    ("gpt2", "v5p-8", {"train.remat": "full", "train.batch_size": 128}),
    ("gpt2", "v6e-4", {"mesh.fsdp": 2, "mesh.tensor": 2, "data.document_masks": True}),
    ("7B", "v5e-64", {"train.remat": "full"}),
    ("125m", "v4-8", {"train.microbatch_size": 4}),
    ("125m", "v5e-8", {"mesh.fsdp": 8}),
    ("125m", "v5p-8", {"train.microbatch_size": 4}),
    ("125m", "v6e-4", {"train.remat": "full"}),
]
MORE_CASES = [
    ("1B", "v6e-8", {}),
    ("1B-gqa", "v6e-16", {"mesh.fsdp": 2, "mesh.tensor": 4, "train.remat": "full"}),
    ("7B", "v5p-64", {"train.remat": "matmuls", "train.batch_size": 64}),
    ("gpt3", "v5p-1024", {}),
    ("gpt3", "v5p-1024", {"mesh.fsdp": 512, "train.microbatch_size": 1, "train.remat": "full"}),
    ("gpt2", "v5e-8", {"train.microbatch_size": 8}),
    ("125m", "v5e-8", {"train.microbatch_size": 4}),
    ("7B", "v5e-64", {"mesh.fsdp": 32, "train.microbatch_size": 1, "train.remat": "full"}),
]


def check(model, hardware, overrides):
    name, shape = MODELS[model]
    config, start = gptjax.load_config(name, shape | overrides), time.monotonic()
    plan = gptjax.plan(config, hardware)
    config.model.vocab_size = plan.vocab_size
    trainer = gptjax.Trainer(config, gptjax.tpu_devices(hardware), segmented=config.data.document_masks)
    total = compiled_memory(trainer.step)
    state = trainer.step.memory_analysis().alias_size_in_bytes  # It is donated, so the outputs share it.

    # Weights and two moments, in float32. An odd vocabulary does not divide over the tensor axis.
    whole = plan.breakdown["token_embedding"] * (plan.vocab_size % 2)
    expected = 12 * ((plan.parameters - whole) / plan.mesh["tensor"] + whole) / plan.mesh["fsdp"]
    error = plan.memory_per_device / total - 1
    conditions = {
        "splash is in the program": "splash_mha_fwd" in trainer.step.as_text(),
        "it fits the chip, as planned": plan.fits and total < MEMORY[hardware.partition("-")[0]],
        "the state is split in proportion": 0.99 < state / expected < 1.06,
        "the estimate is near": abs(error) <= 0.15 and trainer.microbatch_size == plan.microbatch_size,
    }
    failed = [condition for condition, holds in conditions.items() if not holds]
    print(
        f"{model:6} {hardware:8} mesh {'x'.join(map(str, plan.mesh.values())):7} microbatch {plan.microbatch_size:2}  "
        f"remat {plan.remat:7}  state {state / 1e9:5.2f} GB  in all {total / 1e9:5.2f} GB  estimate {error:+4.0%}  "
        f"{time.monotonic() - start:3.0f} s  " + (f"FAILED: {'; '.join(failed)}" if failed else "ok"),
        flush=True,
    )
    return not failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also more layouts and larger models, up to GPT-3")
    os.environ["JAX_PLATFORMS"] = "cpu"
    results = [check(*case) for case in CASES + MORE_CASES * parser.parse_args().all]
    sys.exit(not all(results))

"""Compiles the real train step with the real GPU compiler, on a machine that has no GPU. It needs `cuda-compile`.

It prints what one device computes and moves in one step, and holds that to formulas and budgets. These are counts,
not timings. With --profile it lists the kernels that move the most, which is where tuning starts.
"""

import argparse
import collections
import os
import sys
import tempfile

import jax
import paper_programs
from check_cuda_decoding import decoding_checks

import gptjax
from gptjax.research.plan import counts
from gptjax.run.memory import ERROR, compiled_memory

TWO_LAYERS = {"model.num_layers": 2}
MASKS = {"data.document_masks": True}
# The config, the hardware and the overrides; then the most GB outside products, and the most TFLOP of products.
# The budgets leave about 5% and 1% of room; the first of CASES has 10%.
SMALL_CASES = [
    ("gpt2:full", "h100-8", TWO_LAYERS, 41, 21.0),
    ("gpt2_modern:full", "a100-4", TWO_LAYERS | MASKS | {"mesh.fsdp": 2, "train.remat": "matmuls"}, 118, 42.1),
]
CASES = [
    ("gpt2:full", "h100-8", {}, 115, 49.07),
    ("gpt2_modern:full", "h100-8", {}, 125, 50.8),
    ("gpt2:full", "h100-16", {}, 56, 24.6),
    ("gpt2:full", "h100-1", MASKS | {"train.microbatch_size": 16, "train.batch_size": 64}, 117, 49.1),
    ("gpt2:full", "a100-40gb-8", {"mesh.fsdp": 8}, 146, 49.1),
    ("gpt2:full", "h100-8", {"mesh.tensor": 2, "train.remat": "matmuls"}, 251, 49.1),
    ("gpt2_modern:full", "h100-8", MASKS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 197, 49.4),
    ("125m:full", "h200-8", {"train.dtype": "bfloat16", "train.remat": "full"}, 127, 51.0),
    ("125m:full", "h100-8", {}, 412, 48.2),
    ("gpt2:full", "h100-8", {"model.sliding_window": 256, "model.window_pattern": "SSSL"}, 115, 49.07),
    ("modern:12", "h100-8", {}, 127, 45.2),
    ("modern:12", "h100-8", MASKS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 206, 43.8),
    ("modern:26", "h100-8", {}, 2650, 739),
    ("gpt3", "h100-512", {}, 1350, 7940),
]


def report(title, conditions):
    failed = [condition for condition, holds in conditions.items() if not holds]
    print(f"{title}\n    " + (f"FAILED: {'; '.join(failed)}" if failed else "ok"), flush=True)
    return not failed


def check_counter():
    devices = gptjax.gpu_devices("h100-2")
    pairs = {name: paper_programs.counted_and_expected(name, devices) for name in paper_programs.PROGRAMS}
    return report("the counter", {f"{name}: {found}, not {due}": found == due for name, (found, due) in pairs.items()})


def check_step(name, hardware, overrides, most_gb, most_tflop, profile):
    config = gptjax.load_config(name, overrides)
    plan = gptjax.plan(config, hardware)
    config.model.vocab_size = plan.vocab_size
    trainer = gptjax.Trainer(config, gptjax.gpu_devices(hardware), segmented=config.data.document_masks)
    kernels, memory = counts.kernels(trainer.step.as_text()), compiled_memory(trainer.step)
    found, model, (data, fsdp, tensor) = counts.totals(kernels), trainer.config.model, plan.mesh.values()

    # An odd vocabulary does not divide over the tensor axis.
    table = plan.breakdown["token_embedding"]
    whole = table * (2 - model.tie_embeddings) * (plan.vocab_size % 2)
    weights = 4 * ((plan.parameters - whole) / tensor + whole) / fsdp
    state = weights * (plan.memory["weights"] + plan.memory["optimizer"]) / plan.memory["weights"]
    tokens, length = trainer.config.tokens_per_step / plan.devices, trainer.config.sequence_length
    attention = (16 if plan.remat == "full" else 12) * model.num_layers * model.d_model * length * tokens
    exchanges = [kernel for kernel in kernels if kernel.kind == "exchange"]
    gathers = [kernel for kernel in exchanges if "all-gather" in kernel.instruction.opcode]
    tables = [kernel for kernel in gathers if any(map(is_table(model), kernel.instruction.results))]
    error = plan.memory_per_device / memory - 1
    conditions = {
        "cuDNN does each layer's attention once": found["attention_flops"] == attention * (plan.dtype == "bfloat16"),
        "the state is split in proportion": 0.99 < trainer.step.memory_analysis().alias_size_in_bytes / state < 1.06,
        "the head is gathered at most once a pass": all(kernel.runs <= trainer.passes for kernel in tables),
        f"at most {most_gb} GB outside products": found["bytes_outside_products"] <= most_gb * 1e9,
        f"at most {most_tflop:.1f} TFLOP of products": found["product_flops"] <= most_tflop * 1e12,
        "it fits, as planned": plan.fits and memory < plan.memory_limit,
        "the estimate is near": -ERROR <= error <= 0.2 and trainer.microbatch_size == plan.microbatch_size,
    }
    if data > 1 and 1 in (fsdp, tensor):
        between_replicas = [kernel for kernel in exchanges if fsdp * tensor == 1 or "psum" in kernel.source]
        conditions["each gradient crosses once"] = 0.99 < sum(k.bytes for k in between_replicas) / weights < 1.01

    title = (
        f"{name} on {hardware} {' '.join(f'{key}={value}' for key, value in overrides.items())}\n"
        f"    mesh {data}x{fsdp}x{tensor}, {trainer.passes} passes of {plan.microbatch_size}, "
        f"memory {memory / 1e9:.2f} GB (estimate {error:+.0%})\n"
        f"    products {found['product_flops'] / 1e12:.2f} TFLOP, attention {found['attention_flops'] / 1e12:.2f}; "
        f"{found['bytes_outside_products'] / 1e9:.1f} GB outside them, {found['bytes_exchanged'] / 1e9:.3f} exchanged"
    )
    return report("\n".join([title, *largest(kernels, profile)]), conditions)


def is_table(model):
    """Padded or not, and whole or as one device's share of the vocabulary."""
    return lambda array: array.shape[1:] == (model.d_model,) and array.shape[0] > 4 * model.d_model


def largest(kernels, count):
    moved = collections.Counter()
    for kernel in kernels:
        if kernel.kind == "other":
            results = " ".join(f"{array.dtype}{list(array.shape)}" for array in kernel.instruction.results)
            moved[f"{kernel.source[-50:]}  {results[:50]}"] += kernel.bytes
    return [f"    {amount / 1e9:6.2f} GB  {what}" for what, amount in moved.most_common(count)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only two models of two layers")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list this many kernels of each step")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        results = [check_counter(), report("decoding", decoding_checks(gptjax.gpu_devices("h100-1")))]
        results += [check_step(*case, args.profile) for case in (SMALL_CASES if args.small else CASES + SMALL_CASES)]
        results.append(report("the compilation cache", {"no untuned program is left in it": not os.listdir(cache)}))
    sys.exit(not all(results))

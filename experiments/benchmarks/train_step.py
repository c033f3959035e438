"""Times gptjax's train step beside eager and compiled PyTorch, and beside a large matrix product.

All have the same shape, batch, clipping, AdamW and allocator setting. Each lives in its own process, and they take
turns, so that a noisy machine slows all alike. The `lora` shapes tune SmolLM2-135M beside peft, and beside full tuning.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import gptjax
from gptjax.config import as_dict
from gptjax.storage.models import open_model

NO_BIASES = {f"model.{name}_bias": False for name in ("head", "attention_out", "mlp", "norm")}
NANOGPT = {"model.d_model": 128, "model.context_length": 64, "model.tie_embeddings": True, "train.batch_size": 12}
LORA = {"train.init_from": "HuggingFaceTB/SmolLM2-135M", "train.lora_rank": 8, "data.source": "unread"}
LORA |= {"train.steps": 1000, "train.eval_every": 0, "optimizer.learning_rate": 1e-4, "optimizer.warmup_steps": 0}
# A config, its overrides, and the steps in a turn.
SHAPES = {
    "125m": ("125m", {"train.batch_size": 1}, 1),
    "small": ("shakespeare", NANOGPT | NO_BIASES, 20),
    "lora": ("finetune", LORA | {"train.batch_size": 4, "train.sequence_length": 128}, 1),
    "lora-long": ("finetune", LORA | {"train.batch_size": 4, "train.sequence_length": 512}, 1),
    "gpt2-gpu": ("gpt2", {"train.microbatch_size": 32}, 1),
    "125m-gpu": ("125m", {"train.batch_size": 64, "train.microbatch_size": 8}, 1),
}


def config_of(shape):
    config = gptjax.load_config(*SHAPES[shape][:2])
    if config.train.init_from:
        config.model.update(as_dict(open_model(config.train.init_from).config))
    config.model.vocab_size = config.model.vocab_size or config.data.vocab_size
    config.train.sequence_length = config.train.sequence_length or config.model.context_length
    return config


def host_peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gptjax_side(config, tokens):
    trainer = gptjax.Trainer(config)
    params = config.train.init_from and open_model(config.train.init_from).read_params()
    state, device = trainer.initial_state(params), trainer.devices[0]
    batch = gptjax.Batch(tokens[:, :-1], tokens[:, 1:], np.ones(tokens[:, 1:].shape, np.float32), None)

    def step():
        nonlocal state
        state, metrics = trainer.step(state, trainer.put(batch))
        return metrics["loss"]

    peak = host_peak if device.platform == "cpu" else lambda: device.memory_stats()["peak_bytes_in_use"]
    return step, peak, trainer.flops_per_token * len(tokens) * config.train.sequence_length


def full_side(config, tokens):
    config.train.lora_rank = None
    return gptjax_side(config, tokens)


def product_side(config, tokens):
    import jax

    n = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (n, n), config.train.dtype)
    product = jax.jit(lambda a, b: jax.numpy.dot(a, b, precision="highest" if a.dtype == "float32" else None))
    return lambda: [product(x, x) for _ in range(4)][-1][0, 0], host_peak, 4 * 2 * n**3


def pytorch_side(config, tokens, compiled=False):
    import torch
    import torch_gpt

    gpu = torch.cuda.is_available()
    model = torch_gpt.GPT(config.model, 128 if gpu else 1).to("cuda" if gpu else "cpu")
    optimizer, model = torch_gpt.adamw(model, 1e-4, 0.95), torch.compile(model) if compiled else model

    def step():
        ids = torch.from_numpy(tokens).to("cuda" if gpu else "cpu").long()
        microbatches = ids.split(config.train.microbatch_size or len(ids))
        return torch_gpt.take_step(model, optimizer, microbatches, config.train.dtype == "bfloat16")

    return step, torch.cuda.max_memory_allocated if gpu else host_peak, 0


def peft_side(config, tokens):
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(config.train.init_from, dtype=torch.float32)
    lora = peft.LoraConfig(r=config.train.lora_rank, lora_alpha=config.train.lora_alpha, target_modules="all-linear")
    model, ids = peft.get_peft_model(model, lora).train(), torch.from_numpy(tokens[:, :-1]).long()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=True)

    def step():
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, host_peak, 0


SIDES = {
    "gptjax": gptjax_side,
    "eager": pytorch_side,
    "compiled": lambda *arguments: pytorch_side(*arguments, compiled=True),
    "peft": peft_side,
    "full": full_side,
    "product": product_side,
}


def serve(side, shape):
    """Answers each line on stdin with the seconds that a step took, the peak memory so far, and a step's FLOPs."""
    gptjax.configure()
    config, steps = config_of(shape), 1 if side == "product" else SHAPES[shape][2]
    size = config.train.batch_size, config.train.sequence_length + 1
    step, peak, flops = SIDES[side](
        config, np.random.default_rng(0).integers(config.model.vocab_size, size=size, dtype=np.int32)
    )
    for _ in sys.stdin:
        start = time.perf_counter()
        last = float([step() for _ in range(steps)][-1])
        seconds = (time.perf_counter() - start) / steps
        assert np.isfinite(last)
        print(seconds, peak(), flops, flush=True)


def compare(shape, rounds, python=sys.executable, baselines=("eager", "compiled")):
    """Prints a table. `python` runs the JAX sides."""
    baselines, others = (["peft"], ["full"]) if shape.startswith("lora") else (baselines, [])
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The sides share a GPU.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    workers = {
        side: subprocess.Popen(
            [sys.executable if side in baselines else python, __file__, f"--serve={side}", f"--shapes={shape}"], **pipes
        )
        for side in ("gptjax", *baselines, *others, "product")
    }
    times, peaks, flops = {side: [] for side in workers}, {}, {}
    try:
        for turn in range(rounds + 2):
            for side, worker in workers.items():
                print(file=worker.stdin, flush=True)
                if not (answer := worker.stdout.readline().split()):
                    sys.exit(f"The {side} side failed; its error is above.")
                seconds, peaks[side], flops[side] = map(float, answer)
                times[side] += [seconds] * (turn >= 2)  # The first turns compile and fault memory in.
    finally:
        for worker in workers.values():
            worker.communicate()

    config, rate = config_of(shape), flops["product"] / statistics.median(times.pop("product"))
    tokens = config.train.batch_size * config.train.sequence_length
    print(f"\n{shape}: {tokens:,} tokens a step in {config.train.dtype}; a product runs at {rate / 1e9:,.0f} GFLOP/s")
    for side, seconds in times.items():
        median = statistics.median(seconds)
        print(
            f"  {side:8} {median:.4f} s ({min(seconds):.4f} to {max(seconds):.4f})  {tokens / median:9,.0f} tokens/s"
            f"  {(flops[side] or flops['gptjax']) / median / rate:4.0%} of that rate  peak {peaks[side] / 1e9:.2f} GB"
        )
    best = min(baselines, key=lambda side: statistics.median(times[side]))
    ratios = [theirs / ours for ours, theirs in zip(times["gptjax"], times[best], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"  gptjax is {statistics.median(ratios):.2f} times as fast as {best} PyTorch ({spread})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="125m,small,lora", help=f"some of {','.join(SHAPES)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--baselines", default="eager,compiled")
    parser.add_argument("--python", default=sys.executable, help="the interpreter for gptjax, to try another JAX")
    parser.add_argument("--stock-mkl", action="store_true", help="on AMD's processors, leave the peers slow")
    parser.add_argument("--serve", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve, args.shapes)
    else:
        from fair_mkl import pass_for_intel

        with tempfile.TemporaryDirectory() as scratch:
            if not args.stock_mkl:
                pass_for_intel(scratch)
            for name in args.shapes.split(","):
                compare(name, args.rounds, args.python, args.baselines.split(","))

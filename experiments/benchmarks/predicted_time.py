"""Sets the time that `plan` predicts for this machine beside the time that real train steps take."""

import argparse
import statistics
import time

import numpy as np

import gptjax

SHAKESPEARE = {"model.d_model": 128, "model.context_length": 64, "train.batch_size": 12}
CASES = {
    "shakespeare": ("shakespeare", {}),
    "4 layers, width 128": ("shakespeare", SHAKESPEARE),
    "shakespeare_best": ("shakespeare_best", {}),
    "tiny": ("tiny", {}),
    "quickstart": ("quickstart", {}),
    "width 64, context 512": ("shakespeare", {"model.context_length": 512, "train.batch_size": 4}),
    "6 layers, width 384": (
        "shakespeare",
        {"model.num_layers": 6, "model.d_model": 384, "model.context_length": 256, "train.batch_size": 4},
    ),
    "width 256, 16,000 tokens": ("tiny", {"model.d_model": 256, "data.vocab_size": 16_000, "train.batch_size": 4}),
    "125m trial": ("125m:trial", {}),
}


def step_seconds(config, vocab_size):
    config.model.vocab_size = vocab_size
    trainer = gptjax.Trainer(config)
    tokens = np.random.default_rng(0).integers(vocab_size, size=(config.train.batch_size, config.model.context_length))
    batch = gptjax.Batch(np.int32(tokens), np.int32(tokens), np.ones(tokens.shape, np.float32), None)
    state, times = trainer.initial_state(), []
    while len(times) < 4 or sum(times[1:]) < 2:
        start = time.perf_counter()
        state, metrics = trainer.step(state, trainer.put(batch))
        float(metrics["loss"])
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    gptjax.configure()
    for label, case in CASES.items():
        config = gptjax.load_config(*case)
        plan = gptjax.plan(config)
        predicted, real = plan.seconds / config.train.steps, step_seconds(config, plan.vocab_size)
        share = plan.flops / config.train.steps / real / plan.peak_flops
        print(
            f"{label:25} predicted {predicted:7.4f} s  real {real:7.4f} s  {predicted / real - 1:+4.0%}"
            f"  ({share:.0%} of the products' {plan.peak_flops / 1e9:.0f} GFLOP/s)",
            flush=True,
        )

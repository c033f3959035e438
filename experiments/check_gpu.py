"""Checks gptjax on a GPU, then times its train step beside compiled PyTorch. It downloads nothing.

Without a GPU it runs the same steps at a small size.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np
from benchmarks import train_step

import gptjax

# Int8 keeps 8 bits of each weight, and the errors of a few layers add up.
INT8_TOLERANCE = 0.05


def check_decoding():
    """Trains a small model, and holds its int8 form against float32 and its cached decoding against `logits`."""
    overrides = {"data.tokenizer": "byte", "data.max_tokens": 500_000, "train.steps": 100, "train.eval_every": 0}
    with tempfile.TemporaryDirectory() as workdir:
        gptjax.train(gptjax.load_config("tiny", overrides), workdir)
        exact = gptjax.load(workdir)
    rounded, prompt = exact.quantize(), "def __init__(self"
    text = rounded.generate(prompt, max_new_tokens=24, temperature=0.0)
    tokens, first = np.array([exact.tokenizer.encode(prompt + text)]), len(exact.tokenizer.encode(prompt))
    expected, found = (np.asarray(model.logits(tokens))[0, first - 1 : -1] for model in (exact, rounded))
    error = np.abs(found - expected).max() / np.abs(expected).max()
    # A near tie may fall either way.
    behind = found.max(axis=-1) - found[np.arange(len(found)), tokens[0, first:]]
    ok = 0 < error < INT8_TOLERANCE and behind.max() < 0.01
    detail = f"logits within {error:.1e} of float32; each of {len(found)} tokens within {behind.max():.1e} of the best"
    print(f"{'ok' if ok else 'FAILED':6} int8 decoding: {detail}", flush=True)
    return ok


def passes(*arguments):
    """In a process of its own, which gives the GPU's memory back."""
    return subprocess.run([sys.executable, *arguments]).returncode == 0


def main():
    start = time.monotonic()
    gpu = passes("-c", "import jax, sys; sys.exit(jax.default_backend() != 'gpu')")
    if not gpu:
        print("JAX sees no GPU, so this runs at a small size, and says nothing of a GPU's speed.", flush=True)
    elif not passes("-c", "import torch, sys; sys.exit(not torch.cuda.is_available())"):
        sys.exit("PyTorch does not see the GPU. Install its CUDA build.")
    # `check` tunes the config that it is given, which for the default takes minutes.
    ok = passes("-m", "gptjax.main", "check", "--config=tiny", "--config.train.batch_size=1")
    ok &= passes(__file__, "--decoding")
    for shape in ("gpt2-gpu", "125m-gpu") if gpu else ("small",):
        train_step.compare(shape, rounds=5, baselines=["compiled"])
    print(f"\n{'Passed' if ok else 'FAILED'} in {time.monotonic() - start:.0f} s.")
    return ok


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoding", action="store_true", help="check only int8 decoding")
    gptjax.configure()
    sys.exit(not (check_decoding() if parser.parse_args().decoding else main()))

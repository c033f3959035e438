"""Times whole processes on Tiny Shakespeare: nanoGPT's CPU recipe on PyTorch, and gptjax's configs for it.

Each starts from the text, with empty caches, and ends with the loss on the whole validation text and a saved model.
The baseline gets gptjax's allocator setting, and skips nanoGPT's validation along the way.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from fair_mkl import pass_for_intel
from train_step import config_of

import gptjax

STEPS, WARMUP, PEAK, FLOOR = 2000, 100, 1e-3, 1e-4


def nanogpt(text, folder, seed):
    gptjax.configure()
    import torch
    import torch_gpt

    torch.manual_seed(seed)
    config = config_of("small")
    length = config.model.context_length
    ids = torch.from_numpy(np.unique(np.fromfile(text, np.uint8), return_inverse=True)[1])
    train, validation = (part.unfold(0, length + 1, 1) for part in ids.tensor_split([int(0.9 * len(ids))]))
    model = torch_gpt.GPT(config.model)
    optimizer = torch_gpt.adamw(model, PEAK, 0.99)
    for step in range(STEPS):
        decayed = FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = PEAK * (step + 1) / (WARMUP + 1) if step < WARMUP else decayed
        torch_gpt.take_step(model, optimizer, [train[torch.randint(len(train), (config.train.batch_size,))]])
    with torch.no_grad():
        windows = validation[::length]
        nats = sum(len(part) * model(part[:, :-1], part[:, 1:]).item() for part in windows.split(32))
    torch.save((model.state_dict(), optimizer.state_dict()), Path(folder, "model.pt"))
    print(json.dumps({"val_loss": nats / len(windows)}))


def timed(side, text, python, seed):
    with tempfile.TemporaryDirectory() as folder:
        if side == "nanogpt":
            command = [sys.executable, __file__, f"--text={text}", "--baseline", folder, str(seed)]
        else:
            command = [python, "-m", "gptjax.main", f"--config={side}", f"--config.data.source={text}"]
            command += [f"--config.seed={seed}", f"--workdir={folder}/run", "--json"]
        start = time.perf_counter()
        done = subprocess.run(command, env=os.environ | {"GPTJAX_CACHE": folder}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr}")
        return time.perf_counter() - start, json.loads(done.stdout)["val_loss"]


def compare(text, pythons, configs, rounds):
    sides = [("nanogpt", sys.executable), *((config, python) for python in pythons for config in configs)]
    results = {side: [] for side in sides}
    for seed in range(rounds):
        for side, python in sides:
            results[side, python].append(timed(side, text, python, seed))
    baseline = statistics.median(seconds for seconds, _ in results[sides[0]])
    for (side, python), runs in results.items():
        seconds, losses = zip(*runs, strict=True)
        median = statistics.median(seconds)
        print(
            f"{side:17} {median:5.1f} s ({min(seconds):.1f} to {max(seconds):.1f})  {median / baseline:.2f} of the"
            f" baseline  loss by seed {', '.join(f'{loss:.3f}' for loss in losses)}  {python * (len(pythons) > 1)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="the file of Tiny Shakespeare")
    parser.add_argument("--configs", default="shakespeare_fast,shakespeare_best,shakespeare_record")
    parser.add_argument("--rounds", type=int, default=3, help="each has its own seed")
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="interpreters, to try another JAX")
    parser.add_argument("--stock-mkl", action="store_true", help="let MKL hold back on AMD's processors")
    parser.add_argument("--baseline", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.baseline:
        nanogpt(args.text, args.baseline[0], int(args.baseline[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if not args.stock_mkl:
                pass_for_intel(scratch)
            compare(args.text, args.python, args.configs.split(","), args.rounds)

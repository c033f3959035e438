"""Times the training loader on one core: tokens a second, and the wait for the first batch at any step.

The first corpus is prepared from random tokens and lies in the page cache. The second is the index of a trillion
tokens, whose shards are sparse files. So neither figure includes a disk's own delay.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import gptjax
from gptjax.data import TrainLoader, open_corpus
from gptjax.data.checksums import block_sums, shard_digest, write_sealed

SHAPES = [(512, 1024), (12, 64)]  # Sequences a step, and their length.


def random_corpus(folder, tokens):
    np.random.default_rng(0).integers(0, 257, tokens, np.uint16).tofile(folder / "random.bin")
    config = gptjax.load_config("tiny", {"data.source": folder / "random.bin", "data.tokenizer": "byte"})
    return Path(gptjax.prepare(config, folder / "random").path)


def sparse_corpus(model, folder, tokens):
    """A copy of `model` whose training split is `tokens` zeros that take no space."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("train-*"))
    manifest = json.loads((folder / "corpus.json").read_text())
    each = manifest["train"]["shard_tokens"]
    manifest["train"] |= {"tokens": tokens // each * each, "shards": [shard_digest(bytes(2 * each))] * (tokens // each)}
    (folder / "sums").write_bytes(block_sums(bytes(2 * each), manifest["train"]["shards"][0]))
    for index in range(tokens // each):
        with open(folder / f"train-{index:06d}.tokens", "wb") as shard:
            shard.truncate(2 * each)
        os.link(folder / "sums", f"{shard.name}.crc32")
    del manifest["checksum"]
    write_sealed(folder / "corpus.json", manifest, manifest["format_version"])
    return folder


def tokens_per_second(path, batch_size, length):
    batches = TrainLoader(open_corpus(path), context_length=length, batch_size=batch_size, seed=0).batches(1)
    next(batches)
    speeds, steps = [], min(1000, 10_000_000 // (batch_size * length))
    for _ in range(5):
        start = time.perf_counter()
        tokens = sum(batch.inputs_BT.size for batch in itertools.islice(batches, steps))
        speeds.append(tokens / (time.perf_counter() - start))
    batches.close()
    return statistics.median(speeds)


def seconds_to_first_batch(path, step):
    """From the folder's name alone."""
    start = time.perf_counter()
    batches = TrainLoader(open_corpus(path), context_length=1024, batch_size=512, seed=0).batches(step)
    next(batches)
    seconds = time.perf_counter() - start
    batches.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=250_000_000, help="the size of the first corpus")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as scratch:
        real = random_corpus(Path(scratch), args.tokens)
        trillion = sparse_corpus(real, Path(scratch, "trillion"), 10**12)
        for step in (1, 1_000_000, 1_000_000_000):
            print(f"trillion-token index, step {step:,}: first batch in {seconds_to_first_batch(trillion, step):.2f} s")
        for (name, path), shape in itertools.product([(f"{args.tokens:,}", real), ("a trillion", trillion)], SHAPES):
            speed = tokens_per_second(path, *shape) / 1e6
            print(f"{name} tokens, batches of {shape[0]} x {shape[1]}: {speed:.1f}M tokens a second")


if __name__ == "__main__":
    main()

"""Times whole packing on one core: the wait for the first batch, the memory that takes, and tokens a second.

The pairs are random, with log-normal lengths, and lie in the page cache. They are opened with their stored lengths, and
then without, as pairs that were prepared as a stream are.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import gptjax
from gptjax.data import TrainLoader, open_corpus
from gptjax.data.checksums import write_sealed


def prepare_pairs(folder, count):
    sizes = np.random.default_rng(0).lognormal(3.6, 0.6, (count, 2)).astype(int) + 1
    with open(folder / "pairs.jsonl", "w") as file:
        for index, (prompt, answer) in enumerate(sizes):
            file.write(f'{{"prompt": "{index:x}{"q" * prompt}", "text": "{"a" * answer}"}}\n')
    settings = {"data.source": folder / "pairs.jsonl", "data.tokenizer": "byte", "data.prompt_field": "prompt"}
    gptjax.prepare(gptjax.load_config("tiny", settings), folder / "pairs")


def measure(name, path):
    start = time.process_time()
    loader = TrainLoader(open_corpus(path), context_length=1024, batch_size=512, seed=0)
    loader.batch(10**9, np.arange(1))
    ready, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tokens = sum(batch.inputs_BT.size for batch in map(loader.batch, range(1, 41)))
    speed = tokens / (time.process_time() - ready) / 1e6
    print(f"{name}: first row in {ready - start:.1f} s, peak {peak / 1024:.0f} MiB, {speed:.1f}M tokens a second")
    print(*loader.notes(), flush=True)


def apart(function, *arguments):
    """In a process of its own, so that the peak of memory is its own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=10_000_000)
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as scratch:
        apart(prepare_pairs, Path(scratch), args.examples)
        apart(measure, "stored lengths", folder := Path(scratch, "pairs"))
        manifest = json.loads((folder / "corpus.json").read_text())
        del manifest["checksum"], manifest["lengths"]
        write_sealed(folder / "corpus.json", manifest, manifest["format_version"])
        apart(measure, "lengths found from the tokens", folder)


if __name__ == "__main__":
    main()

"""Times a real run, with its data and logs, beside the bare step on a batch that is already on the device.

They take turns in one process: after each `--turn` steps of the run, the bare step gets as many.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise

import jax

import gptjax
from gptjax.data import TrainLoader


def compare(name, turn, rounds):
    overrides = {"train.steps": turn * (rounds + 2), "train.eval_every": 0}
    config = gptjax.load_config(name, overrides)
    if turn % config.train.log_every:
        raise SystemExit(f"--turn must be a multiple of the config's train.log_every, {config.train.log_every}.")
    corpus = gptjax.prepare(config)
    config.model.vocab_size = corpus.vocab_size
    trainer, rows = gptjax.Trainer(config, segmented=corpus.document_masks), config.train.batch_size
    loader = TrainLoader(corpus, context_length=trainer.config.sequence_length, batch_size=rows, seed=0)
    batch, state = trainer.put(next(loader.batches(1, trainer.local_rows(rows)))), trainer.initial_state()
    marks = []

    def bare_turn(line):
        nonlocal state
        if line["step"] % turn == 0:
            start = time.perf_counter()
            for _ in range(turn):
                state, _ = trainer.step(state, batch)
            jax.block_until_ready(state)
            marks.append((start, time.perf_counter()))

    with tempfile.TemporaryDirectory() as workdir:
        gptjax.train(config, workdir, on_log=bare_turn)
    # The first turn compiles, and the last one validates.
    pairs = [(start - before, end - start) for (_, before), (start, end) in pairwise(marks[:-1])]
    loop, bare = (statistics.fmean(side) / turn for side in zip(*pairs, strict=True))
    each = sorted(ours / theirs - 1 for ours, theirs in pairs)
    print(
        f"{name}: a step takes {loop:.5f} s in the loop and {bare:.5f} s bare: {loop / bare - 1:+.1%}"
        f" (turns: {each[0]:+.1%} to {each[-1]:+.1%}, median {statistics.median(each):+.1%})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--turn", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    gptjax.configure()
    compare(args.config, args.turn, args.rounds)

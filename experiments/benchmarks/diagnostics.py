"""What `train.diagnostics_every` and `train.skip_spikes` cost beside the step. The programs take turns."""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

import gptjax
from gptjax.run.diagnostics import layer_figures
from gptjax.run.memory import compiled_memory


def timed(work):
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def compare(name, rounds):
    config = gptjax.load_config(name)
    config.model.vocab_size = config.model.vocab_size or config.data.vocab_size
    trainer = gptjax.Trainer(config)
    config.train.skip_spikes = 1e6  # It judges every step, and skips none.
    guarded = gptjax.Trainer(config)
    c = trainer.config
    ids = np.random.default_rng(0).integers(c.model.vocab_size, size=(c.train.batch_size, c.sequence_length + 1))
    batch = trainer.put(gptjax.Batch(np.int32(ids[:, :-1]), np.int32(ids[:, 1:]), np.float32(ids[:, 1:] >= 0), None))
    pure = functools.partial(layer_figures, c, trainer.model, trainer.optimizer, trainer.passes)
    figures, compiling = timed(lambda: trainer.lower_beside(pure).compile())

    state, other, ratios = trainer.initial_state(), guarded.initial_state(), []
    for _ in range(rounds + 1):  # The first compiles the steps.
        _, measuring = timed(functools.partial(figures, state, batch))
        (state, _), stepping = timed(functools.partial(trainer.step, state, batch))
        (other, _), judging = timed(functools.partial(guarded.step, other, batch))
        ratios.append((measuring / stepping, judging / stepping))
    measuring, judging = map(statistics.median, zip(*ratios[1:], strict=True))
    print(
        f"{name}: diagnostics take {measuring:.2f} steps, or {measuring / 100:.2%} at every 100; "
        f"{compiling:.1f} s to compile, unless cached; {compiled_memory(figures) / compiled_memory(trainer.step):.2f} "
        f"times the step's memory. Skipping spikes: {judging - 1:+.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    gptjax.configure()
    compare(args.config, args.rounds)

"""Times a config's train step over a few microbatch and attention block sizes."""

import time
from dataclasses import replace

import jax
import numpy as np

from gptjax.config import Config
from gptjax.config.model import divisors
from gptjax.data import Batch
from gptjax.run.trainer import Trainer
from gptjax.system import console, hosts
from gptjax.system.errors import require

LARGEST_MICROBATCH = 32
BLOCKS = {"splash": (512, 2048), "blocked": (128, 512)}  # Either side of each kernel's default.
TIMED_STEPS = 3


def random_batch(rows: int, length: int, vocab_size: int) -> Batch:
    tokens = np.random.default_rng(0).integers(vocab_size, size=(rows, length + 1), dtype=np.int32)
    return Batch(tokens[:, :-1], tokens[:, 1:], np.ones((rows, length), np.float32), None)


def tokens_per_second(trainer: Trainer) -> float:
    """On random tokens, after a step that warms up. Every host gets the slowest one's figure."""
    config = trainer.config
    rows = len(trainer.local_rows(config.train.batch_size))
    state, batch = trainer.initial_state(), random_batch(rows, config.sequence_length, config.model.vocabulary)
    seconds = []
    for _ in range(TIMED_STEPS + 1):
        start = time.perf_counter()
        state, _ = jax.block_until_ready(trainer.step(state, trainer.put(batch)))
        seconds.append(time.perf_counter() - start)
    (ticks,) = hosts.highest(int(np.median(seconds[1:]) * 1e5) + 1)
    return config.tokens_per_step / (ticks / 1e5)


def tune(config: Config) -> str:
    """Tries microbatch sizes, then block sizes with the best of those, and names the winners as flags.

    `config` has its vocabulary's size.
    """
    usual = Trainer(config)
    share, shards = usual.microbatch_size * usual.passes, usual.pass_size // usual.microbatch_size
    fitting = divisors(share, LARGEST_MICROBATCH)
    speeds: dict[tuple[int, int | None], float] = {}

    def attempt(microbatch: int, block: int | None) -> None:
        batch_size = min(share, 2 * fitting[-1] // microbatch * microbatch) * shards  # Short steps save time.
        train = replace(config.train, batch_size=batch_size, microbatch_size=microbatch, attention_block=block)
        try:
            speeds[microbatch, block] = tokens_per_second(Trainer(replace(config, train=train)))
            outcome = f"{speeds[microbatch, block]:,.0f} tokens/s"
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            outcome = "does not fit"
        console.note(f"  microbatch {microbatch}, attention block {block or 'unset'}: {outcome}")

    for tried, microbatch in enumerate(reversed(fitting), 1):
        attempt(microbatch, None)
        if tried >= 3 and speeds:
            break
    require(speeds, "No microbatch size fits. Try train.remat=full, or a larger mesh.fsdp.")
    best = max(speeds, key=speeds.__getitem__)
    blocks = BLOCKS.get(usual.model.execution.attention, ())
    for block in blocks:
        if block <= config.sequence_length:
            attempt(best[0], block)
    best = max(speeds, key=speeds.__getitem__)
    keys = {"microbatch_size": best[0], "attention_block": best[1]}
    flags = " ".join(f"--config.train.{key}={value}" for key, value in keys.items() if value)
    return f"{speeds[best]:,.0f} tokens/s with {flags}"

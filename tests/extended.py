"""What the tests of extensions share: the manual's code, a small trainer, and forgetting what was registered."""

import functools
import re
from pathlib import Path

import jax
import numpy as np

import gptjax
from gptjax.config import extensions

MANUAL = Path(__file__).parents[1] / "docs/extending.md"


def manual_code():
    return re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def built_in_entries():
    return {key: entry for key, entry in extensions._ENTRIES.items() if key[1] in extensions.BUILT_IN[key[0]]}


def drop_extensions():
    extensions._ENTRIES = built_in_entries()
    extensions.IMPORTED.clear()


def small_trainer(devices=None, segmented=False, **overrides):
    """Two underscores stand for a key's dot."""
    settings = {"model.num_layers": 3, "model.d_model": 16, "model.num_heads": 2, "model.context_length": 8}
    settings |= {"model.vocab_size": 11, "model.init_std": 0.3, "optimizer.warmup_steps": 0, "train.batch_size": 4}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return gptjax.Trainer(
        gptjax.load_config(Path(__file__).parent / "fixtures/defaults.py", settings), devices, segmented
    )


def small_batch(rows=4):
    """Its rows have unequal numbers of targets."""
    tokens = np.random.default_rng(0).integers(11, size=(rows, 9), dtype=np.int32)
    weights = np.float32(np.arange(8) < np.resize([8, 1, 0, 3], (rows, 1)))
    return gptjax.Batch(tokens[:, :-1], tokens[:, 1:], weights, None)


def one_step(trainer):
    """The weights before and after it, and its metrics."""
    state = trainer.initial_state()
    before = jax.tree.map(np.array, state.params)
    state, metrics = trainer.step(state, trainer.put(small_batch(trainer.config.train.batch_size)))
    return before, *jax.device_get((state.params, metrics))


def assert_close(found, expected, atol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol, rtol=1e-5), found, expected)

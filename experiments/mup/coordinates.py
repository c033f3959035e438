"""The coordinate check (Yang et al., 2022): how far a few steps move each activation, at one width."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import gptjax

PARTS = ("attention", "mlp", "logits")


def movement(config: Any, rows_SBT: np.ndarray) -> dict[str, float]:
    """Trains on each batch but the last, and gives the root mean square change of each part's output on that one."""
    trainer = gptjax.Trainer(config)

    @jax.jit
    def activations(params: Any) -> dict[str, jax.Array]:
        outputs = collections.defaultdict(list)

        def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            output = method(*args, **kwargs)
            if context.method_name == "__call__" and context.module.name in PARTS:
                outputs[context.module.name].append(jax.tree.leaves(output)[0])
            return output

        with nn.intercept_methods(record):
            x_BTD, head, _ = trainer.model.forward(params, rows_SBT[-1, :, :-1])
        return {name: jnp.stack(layers) for name, layers in outputs.items()} | {"logits": head.logits(x_BTD)}

    state = trainer.initial_state()
    before = jax.device_get(activations(state.params))
    for rows_BT in rows_SBT[:-1]:
        batch = gptjax.Batch(rows_BT[:, :-1], rows_BT[:, 1:], np.ones(rows_BT[:, 1:].shape, np.float32), None)
        state, _ = trainer.step(state, trainer.put(batch))
    after = jax.device_get(activations(state.params))
    return {part: float(np.sqrt(np.mean(np.square(after[part] - before[part])))) for part in PARTS}

"""A second head, which predicts the token after the next, added to gptjax from outside.

The objective owns the head, so the model that it trains is an ordinary one.
"""

import jax
import jax.numpy as jnp

import gptjax


def two_ahead(batch: gptjax.Batch) -> gptjax.Batch:
    """Gives each position the next one's target and weight. A row's last position has none, and weighs nothing."""

    def shifted(x_BT: jax.Array, by: int, fill: int) -> jax.Array:
        return jnp.pad(x_BT, ((0, 0), (0, by)), constant_values=fill)[:, by:]

    weights_BT = shifted(batch.weights_BT, 1, 0)
    if batch.segments_BT is not None:
        # Segments number the inputs' documents. That of a row's last target is unknown, so it is left out too.
        weights_BT *= shifted(batch.segments_BT, 2, -1) == batch.segments_BT
    return batch._replace(targets_BT=shifted(batch.targets_BT, 1, 0), weights_BT=weights_BT)


@gptjax.register("objective", "two_ahead", ahead_weight=0.3)
class TwoAhead(gptjax.Objective):
    """The usual loss, and `train.ahead_weight` times that of the second head."""

    def loss(self, x_BTD: jax.Array, head: gptjax.Head, batch: gptjax.Batch) -> jax.Array:
        shape = (self.config.model.vocab_size, self.config.model.d_model)
        table_VD = self.layer.weight("ahead", shape, "head", ("vocab", "embed"))
        ahead = two_ahead(batch)
        total = super().loss(x_BTD, gptjax.Head(table_VD), ahead)

        def per_target(weights_BT: jax.Array) -> jax.Array:
            return total / jnp.where(weights_BT.any(), weights_BT.sum(), 1)

        self.layer.log("ahead_loss", per_target(ahead.weights_BT))
        # The step weighs this by the microbatch's next-token targets. Dividing by those makes its size immaterial.
        self.layer.add_loss("ahead_term", self.config.train.ahead_weight * per_target(batch.weights_BT))
        return super().loss(x_BTD, head, batch)

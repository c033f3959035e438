"""What a model is trained to do: predict each next token, unless an extension says otherwise."""

import dataclasses

import jax

from gptjax.config import Config, extensions
from gptjax.data import Batch
from gptjax.model import Model
from gptjax.ops.cross_entropy import CHUNK_LOGITS, VOCAB_MULTIPLE, Head, chunked_cross_entropy


@dataclasses.dataclass(frozen=True)
class Objective:
    """An extension overrides `examples`, `loss` or both. Validation takes its examples, with this class's loss."""

    config: Config
    platform: str = "cpu"

    def examples(self, batch: Batch, keys_B: jax.Array) -> Batch:
        """What the model reads and predicts, from a batch whose targets are the next tokens. Each row has a key."""
        return batch

    def loss(self, x_BTD: jax.Array, head: Head, batch: Batch) -> jax.Array:
        """Summed over the targets, each times its weight. `head.logits(x_BTD)` gives the logits."""
        tuning = CHUNK_LOGITS[self.platform], VOCAB_MULTIPLE[self.platform]
        return chunked_cross_entropy(x_BTD, head, batch.targets_BT, batch.weights_BT, self.config.train.z_loss, *tuning)


def build_objective(config: Config, model: Model) -> Objective:
    return (extensions.find("objective", config.train.objective) or Objective)(config, model.execution.platform)

"""All the weights that a config's train step holds, and the arithmetic that they take. Nothing is allocated."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, extensions
from gptjax.config.model import layer_windows
from gptjax.data import Batch, Tokenizer
from gptjax.model import Execution, Model, Params, build_model, count_parameters
from gptjax.model.weights import by_name, head_spec, specs_of
from gptjax.system.errors import require
from gptjax.training.objective import OWN, examples, loss_layer
from gptjax.training.trainable import trained, with_factor_specs

if TYPE_CHECKING:
    from gptjax.storage.stored import StoredModel

_AFTER_THE_BLOCKS = {"final_norm", "head", "head_bias", OWN}


class Blueprint:
    """`config` is resolved, and has its vocabulary's size. With `segmented`, batches carry document boundaries."""

    def __init__(self, config: Config, segmented: bool = False) -> None:
        self.config, self._segmented = config, segmented or config.data.document_masks
        self.model = build_model(config.model, Execution(config.train.dtype, attention="plain"))
        self.frozen: dict[str, StoredModel] = {}  # The models that the objective runs, by the names that it gives.
        self.parameters = count_parameters(self.model.specs())
        own = specs_of(jax.eval_shape(lambda: self.declare_objective(jax.random.key(0))))
        self.specs = with_factor_specs(config, self.model.specs() | ({OWN: own} if own else {}))
        self.trained = trained(config, self.specs)
        self.frozen_models = [build_model(stored.config) for stored in self.frozen.values()]
        self.frozen_specs = [model.specs() for model in self.frozen_models]

    @property
    def state_bytes(self) -> int:
        """Of every weight, and of a gradient and Adam's two moments for each that trains."""
        held: Any = self.specs, self.frozen_specs
        return 4 * count_parameters(held) + 12 * count_parameters(self.trained)

    @property
    def goes_back_through_blocks(self) -> bool:
        return bool(self.trained.keys() - _AFTER_THE_BLOCKS)

    @property
    def product_flops(self) -> int:
        """For a token: each product's forward pass, and the gradients of its input and weight where they are needed."""
        forward, trained = _matrices(self.specs), by_name(self.trained)
        idle = [] if self.goes_back_through_blocks else ["blocks"] + ["head"] * ("final_norm" not in self.trained)
        back = sum(size for name, size in forward.items() if name.partition(".")[0] not in idle)
        others = sum(sum(_matrices(specs).values()) for specs in self.frozen_specs)
        return 2 * (sum(forward.values()) + back + sum(forward[name] for name in forward.keys() & trained) + others)

    @property
    def flops_per_token(self) -> int:
        """With attention over the whole square or window and no remat, as shares of peak are quoted."""
        T, passes = self.config.sequence_length, 3 if self.goes_back_through_blocks else 1
        return (
            self.product_flops + passes * _attention(self.model, T) + sum(_attention(m, T) for m in self.frozen_models)
        )

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        """A frozen model reads the run's ids."""
        for name, stored in self.frozen.items():
            same = stored.tokenizer.fingerprint == tokenizer.fingerprint
            require(same, f"The objective runs {name}, whose tokenizer is not this run's. Set data.tokenizer={name}.")

    def declare_objective(self, key: jax.Array) -> Params:
        """Traces the objective on stand-ins, which shows its weights and the models that it runs."""
        if not extensions.chosen("train", self.config.train):  # Ours has neither, and a trace delays the start.
            return {}
        ids = jnp.zeros((self.config.train.batch_size, self.config.sequence_length), jnp.int32)
        batch = Batch(ids, ids, jnp.ones(ids.shape), ids if self._segmented else None)  # type: ignore[arg-type]
        batch = examples(self.config, self.model, batch, jax.random.split(key, len(ids)))
        keys_B = jax.random.split(key, len(batch.inputs_BT))
        layer = loss_layer(self.config, self.model, self._stand_in_for_frozen, batch, keys_B)
        return layer.init(key, *self._stand_in(self.model, batch)).get("params", {})

    def _stand_in_for_frozen(self, name: str, batch: Batch) -> tuple:
        from gptjax.storage.models import open_for_run  # Few runs need all that it imports.

        if name not in self.frozen:
            self.frozen[name] = open_for_run(name, self.config.data)
        theirs, ours, T = self.frozen[name].config, self.config.model, batch.inputs_BT.shape[1]
        require(
            theirs.vocab_size == ours.vocab_size,
            f"{name} has {theirs.vocab_size:,} tokens, and this run {ours.vocab_size:,}. Set data.tokenizer={name}.",
        )
        require(theirs.context_length >= T, f"{name} sees {theirs.context_length} tokens. Lower train.sequence_length.")
        return self._stand_in(build_model(theirs), batch)

    def _stand_in(self, model: Model, batch: Batch) -> tuple:
        head = model.head_of(jax.tree.map(lambda spec: jnp.zeros(spec.shape), model.specs()))
        return jnp.zeros((*batch.inputs_BT.shape, head.table_VD.shape[1]), self.config.train.dtype), head


def _matrices(specs: Params) -> dict[str, int]:
    """The sizes of the weights that multiply each token. An embedding is only looked up, unless it is the head too."""
    head = head_spec(specs)
    return {name: spec.size for name, spec in by_name(specs).items() if spec.role in ("matrix", "head") or spec is head}


def _attention(model: Model, length: int) -> int:
    """The FLOPs of a token's forward pass."""
    c = model.config
    keys = sum(min(window or length, length) for window in layer_windows(c))
    return 4 * model.attentions() * c.num_heads * c.head_width * keys

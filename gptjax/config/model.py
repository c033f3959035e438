"""The `model` section: the shape of the network and its switches."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from gptjax.config import extensions
from gptjax.config.extensible import Extensible
from gptjax.config.limits import WIDEST, require_within
from gptjax.system.errors import Error, require, require_choice

ARCHITECTURES = ("gpt", "toy")
NORMS = ("layernorm", "rmsnorm")
POSITIONS = ("learned", "rope")
MUP_HEAD_WIDTH = 64  # Where muP's attention scale, 1/E, meets the usual 1/sqrt(E).


class RopeScaling(NamedTuple):
    factor: float
    original_context: int
    low_freq_factor: float
    high_freq_factor: float


ROPE_SCALING_KEYS = tuple(f"rope_{name}" for name in RopeScaling._fields)


@dataclass(frozen=True)
class ModelConfig(Extensible):
    architecture: str = "gpt"
    """`gpt`, or `toy`: one hidden layer and no attention, shaped by `d_model` and `d_ff` alone."""
    num_layers: int = 4
    """Transformer blocks."""
    d_model: int = 128
    """Width of the residual stream."""
    num_heads: int = 4
    """Query heads."""
    num_kv_heads: int | None = None
    """Key and value heads. Fewer than `num_heads` is grouped-query attention. Unset: `num_heads`."""
    head_dim: int | None = None
    """Width of a head. Unset: `d_model / num_heads`."""
    d_ff: int | None = None
    """Hidden width of the MLP. Unset: `4 * d_model`."""
    context_length: int = 128
    """The most tokens that the model sees at once."""
    vocab_size: int | None = None
    """For `plan`, when no tokenizer is at hand. Training always takes the tokenizer's size."""
    tie_embeddings: bool = False
    """Use the token embedding as the output projection too."""
    dropout: float = 0.0
    """On the embeddings and the residual branches, not on attention weights."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    attention_out_bias: bool = True
    """A bias on attention's output projection."""
    mlp_bias: bool = True
    """Biases in the MLP."""
    norm_bias: bool = True
    """A bias in each LayerNorm. RMSNorm has none."""
    head_bias: bool = False
    """A bias on the logits."""
    norm: str = "layernorm"
    """`layernorm` or `rmsnorm`."""
    norm_eps: float = 1e-5
    """Added to a norm's variance."""
    norm_scale: bool = True
    """A learned scale in each norm."""
    embedding_norm: bool = False
    """A norm on the embeddings, before the first block."""
    attention: str = "causal"
    """`causal`, or an extension."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys, before the rotation."""
    positions: str = "learned"
    """`learned` embeddings, or `rope`, which rotates queries and keys."""
    rope_theta: float = 10000.0
    """The base of the rotary frequencies."""
    mlp: str = "gelu"
    """`gelu` (GPT-2's tanh form), `gelu_exact`, `relu2` (squared ReLU), `swiglu`, or an extension."""
    logit_cap: float | None = None
    """Soft-capping: the logits become `cap * tanh(logits / cap)`."""
    init_std: float = 0.02
    """Of the initial weights. Projections onto the residual stream start `sqrt(2 * num_layers)` smaller."""
    zero_init: bool = False
    """Start the projections onto the residual stream at zero, and the head too unless it is tied."""
    mup_base_width: int | None = None
    """Switches muP on: the `d_model` at which the other settings were tuned. Tune with it on."""
    block: str = "pre_norm"
    """`pre_norm` (attention, then the MLP, each after a norm), or an extension."""
    sliding_window: int | None = None
    """How many tokens a token sees, itself included. Unset: all before it."""
    window_pattern: str | None = None
    """Letters that repeat over the layers, as in `SSSL`: an `S` layer has the window, an `L` none. Unset: `S`."""
    rope_factor: float = 1.0
    """Llama 3.1's rotary scaling: how many times slower the slow pairs of channels turn. 1 is no scaling."""
    rope_original_context: int = 8192
    """The context before that scaling. A pair is slow or fast by how often it turns in this many tokens."""
    rope_low_freq_factor: float = 1.0
    """A pair with fewer turns than this is slowed by all of `rope_factor`."""
    rope_high_freq_factor: float = 4.0
    """A pair with more turns than this keeps its speed. Those between the two are blended."""
    convolution: int = 0
    """Each channel of the MLP's input is mixed over so many tokens, its own the last; 0 for none. Try 4."""
    ngram_length: int = 1
    """A token's embedding gains one for each run of 2 up to so many tokens that ends with it; 1 for none."""
    ngram_rows: int = 32_768
    """The size of the one table into which those runs are hashed."""

    def __post_init__(self) -> None:
        require_within("model.", self)
        require_choice("model.architecture", self.architecture, ARCHITECTURES)
        require(
            self.architecture != "toy"
            or not (self.num_layers > 1 or self.tie_embeddings or self.dropout or self.mup_base_width),
            "The toy model has one layer, and no tying, dropout or muP. For those, use model.architecture=gpt.",
        )
        require(
            self.architecture != "toy" or not own_parts(self),
            "The toy model has no convolution and no n-grams. For those, use model.architecture=gpt.",
        )
        require_choice("model.norm", self.norm, NORMS)
        require_choice("model.positions", self.positions, POSITIONS)
        for kind in ("attention", "mlp", "block"):
            extensions.require_known(kind, extensions.choice(kind, self))
        window, pattern = (extensions.setting(self, key) for key in ("sliding_window", "window_pattern"))
        if pattern is not None:
            require(re.fullmatch("[SL]+", pattern), f"model.window_pattern={pattern!r} must be S and L, as in SSSL.")
            require(window or "S" not in pattern, f"model.window_pattern={pattern} needs a model.sliding_window.")
        require(
            self.architecture != "toy" or not (window or "block" in extensions.chosen("model", self)),
            "The toy model has no blocks and no windows. For those, use model.architecture=gpt.",
        )
        if self.head_dim is None:
            _require_divisor("num_heads", self.num_heads, "d_model", self.d_model)
        _require_divisor("num_kv_heads", self.kv_heads, "num_heads", self.num_heads)
        require(
            self.num_heads * self.head_width <= WIDEST,
            f"model.num_heads={self.num_heads} times model.head_dim={self.head_dim} must be at most {WIDEST:,}.",
        )
        require(
            self.positions != "rope" or self.head_width % 2 == 0,
            f"Rotary positions turn pairs of channels, but a head is {self.head_width} wide. "
            "Change model.d_model or model.num_heads to make that even.",
        )
        if scaling := rope_scaling(self):
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            require(low < high, f"model.rope_low_freq_factor={low} must be below model.rope_high_freq_factor={high}.")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.d_model // self.num_heads

    @property
    def mlp_width(self) -> int:
        return self.d_ff or 4 * self.d_model

    @property
    def width_ratio(self) -> float:
        """How much wider the model is than muP's base; 1 without muP."""
        return self.d_model / (self.mup_base_width or self.d_model)

    @property
    def query_scale(self) -> float:
        """What muP multiplies the attention scores by."""
        return (MUP_HEAD_WIDTH / self.head_width) ** 0.5 if self.mup_base_width else 1.0

    @property
    def vocabulary(self) -> int:
        """`vocab_size`, for code that runs once it is known."""
        if self.vocab_size is None:
            raise Error("The vocabulary's size is not known yet. Set model.vocab_size.")
        return self.vocab_size


# An extension's keys are attributes of the section, so a new property there could take a name that one has.
def window_period(config: ModelConfig) -> tuple[int | None, ...]:
    """The windows of the first layers, which the later ones repeat. One that holds the whole context is none."""
    window, pattern = (extensions.setting(config, key) for key in ("sliding_window", "window_pattern"))
    if window is None or window >= config.context_length:
        return (None,)
    return tuple(window if letter == "S" else None for letter in (pattern or "S")[: config.num_layers])


def layer_windows(config: ModelConfig) -> list[int | None]:
    return list(itertools.islice(itertools.cycle(window_period(config)), config.num_layers))


def own_parts(config: ModelConfig) -> dict[str, int]:
    """The switches that are on and that no other library has, each with the value that turns it off."""
    defaults = {key: getattr(ModelConfig, key) for key in ("convolution", "ngram_length")}
    return {key: off for key, off in defaults.items() if extensions.setting(config, key) != off}


def rope_scaling(config: ModelConfig) -> RopeScaling | None:
    scaling = RopeScaling(*(extensions.setting(config, key) for key in ROPE_SCALING_KEYS))
    return scaling if config.positions == "rope" and scaling.factor != 1 else None


def divisors(number: int, most: int | None = None) -> list[int]:
    """The counts of equal parts into which `number` splits, from 1 up to `most`."""
    return [n for n in range(1, min(number, most or number) + 1) if number % n == 0]


def _require_divisor(key: str, value: int, of_key: str, of_value: int) -> None:
    if of_value % value:
        fitting = ", ".join(map(str, divisors(of_value, 128)))
        raise Error(f"model.{key}={value} does not divide model.{of_key}={of_value}. Use one of: {fitting}.")

"""The settings that may be `auto`, and what then chooses each."""

from collections.abc import Collection
from typing import Any

AUTO = "auto"
# `run/choosing.py` chooses these, from the model and the data alone.
CHOOSABLE = (
    *("train.steps", "train.batch_size", "train.sequence_length", "train.eval_every"),
    *("optimizer.learning_rate", "optimizer.warmup_steps"),
)
# With `train.minutes`, `run/dial.py` chooses these.
SIZED = (
    *("model.num_layers", "model.d_model", "model.num_heads", "model.head_dim", "model.context_length"),
    *("model.init_std", "model.ngram_length", "model.ngram_rows"),
    *("data.vocab_size", "data.sample_chars", "data.max_tokens"),
    *("optimizer.learning_rate", "optimizer.weight_decay", "optimizer.ngram_decay", "optimizer.muon_momentum"),
    *("train.steps", "train.batch_size", "train.eval_every", "train.final_eval_tokens", "train.dtype"),
)
# Until it is chosen, a setting has its default, or this. Unlike the default, it suits any width and number of heads.
STAND_INS = {"model.head_dim": 64}


def is_auto(key: str, value: Any) -> bool:
    return key in (*CHOOSABLE, *SIZED) and isinstance(value, str) and value == AUTO


def unsized(automatic: Collection[str]) -> list[str]:
    """Those of the keys that only `train.minutes` can decide."""
    return [key for key in SIZED if key in automatic and key not in CHOOSABLE]

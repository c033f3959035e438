"""The range of every number in a config, and the length of every list. Each lies well beyond what real runs use."""

from typing import Any, NamedTuple

from gptjax.system.errors import require

LONGEST_LIST = 4096
# Limits on products, beyond which even working out that a run cannot fit would take too long, or overflow.
MOST_TOKENS_A_STEP = 2**30
MOST_BLOCKS_A_SEQUENCE = 2**16
WIDEST = 2**20


class Range(NamedTuple):
    low: float
    high: float
    ends: str = "[]"  # A round bracket leaves that end out.

    def __str__(self) -> str:
        return f"{self.ends[0]}{_shown(self.low)}, {_shown(self.high)}{self.ends[1]}"

    def require(self, key: str, value: float) -> None:
        low, high = _shown(self.low), _shown(self.high)
        lower = (value >= self.low, f"{low} or more") if self.ends[0] == "[" else (value > self.low, f"above {low}")
        upper = (value <= self.high, f"at most {high}") if self.ends[1] == "]" else (value < self.high, f"below {high}")
        for holds, bound in (lower, upper):
            require(holds, f"{key}={_shown(value)} must be {bound}.")


def _shown(number: float) -> str:
    return str(number) if abs(number) < 1e10 else f"{number:.3g}"


_FLOAT32 = 1e38
_ANY = 2**63  # For caps and intervals, where a huge number is a way to say "never".
_AMOUNT, _POSITIVE, _BELOW_ONE = Range(0, _FLOAT32), Range(0, _FLOAT32, "(]"), Range(0, 1, "[)")
_WIDTH, _HEADS, _LENGTH, _DEVICES = Range(1, WIDEST), Range(1, 2**14), Range(1, 2**24), Range(1, 2**20)
_CAP, _INTERVAL = Range(1, _ANY), Range(0, _ANY)
_OF_AN_EXTENSION = {int: Range(-_ANY, _ANY), float: Range(-_FLOAT32, _FLOAT32)}

RANGES = {
    "seed": Range(0, 2**32 - 1),
    "model.num_layers": Range(1, 4096),
    "model.d_model": _WIDTH,
    "model.num_heads": _HEADS,
    "model.num_kv_heads": _HEADS,
    "model.head_dim": _WIDTH,
    "model.d_ff": Range(1, 8 * WIDEST),
    "model.context_length": _LENGTH,
    "model.vocab_size": Range(1, 2**24),
    "model.dropout": _BELOW_ONE,
    "model.norm_eps": _POSITIVE,
    "model.rope_theta": _POSITIVE,
    "model.logit_cap": _POSITIVE,
    "model.init_std": _POSITIVE,
    "model.mup_base_width": _WIDTH,
    "model.sliding_window": _CAP,
    "model.rope_factor": Range(1, _FLOAT32),
    "model.rope_original_context": _LENGTH,
    "model.rope_low_freq_factor": _POSITIVE,
    "model.rope_high_freq_factor": _POSITIVE,
    "model.convolution": Range(0, 64),
    "model.ngram_length": Range(1, 16),
    "model.ngram_rows": Range(1, 2**26),
    "data.weights": _POSITIVE,
    "data.val_fraction": Range(0, 1, "()"),
    "data.max_tokens": _CAP,
    "data.max_val_tokens": _CAP,
    "data.reading_rules": Range(1, 2),
    "data.vocab_size": Range(1, 2**24),
    "data.sample_chars": _CAP,
    "data.max_lost_share": Range(0, 1),
    "data.workers": Range(1, 4096),
    "data.cache_gb": Range(0, 10**12),
    "optimizer.learning_rate": _AMOUNT,
    "optimizer.warmup_steps": _INTERVAL,
    "optimizer.decay_fraction": Range(0, 1, "(]"),
    "optimizer.final_fraction": _AMOUNT,
    "optimizer.weight_decay": _AMOUNT,
    "optimizer.clip_norm": _AMOUNT,
    "optimizer.beta1": _BELOW_ONE,
    "optimizer.beta2": _BELOW_ONE,
    "optimizer.epsilon": _POSITIVE,
    "optimizer.muon_momentum": _BELOW_ONE,
    "optimizer.muon_rms": _AMOUNT,
    "optimizer.ngram_decay": _AMOUNT,
    "train.steps": Range(1, 2**31 - 1),
    "train.batch_size": Range(1, 2**20),
    "train.microbatch_size": _CAP,
    "train.device_memory_gb": Range(0, 10**9),
    "train.sequence_length": _LENGTH,
    "train.z_loss": _AMOUNT,
    "train.attention_block": _LENGTH,
    "train.log_every": _CAP,
    "train.eval_every": _INTERVAL,
    "train.eval_tokens": _CAP,
    "train.final_eval_tokens": _CAP,
    "train.checkpoint_every": _INTERVAL,
    "train.checkpoint_minutes": _INTERVAL,
    "train.keep_checkpoints": _CAP,
    "train.stop_after": _CAP,
    "train.sample_tokens": Range(0, 2**24),
    "train.keep_every": _INTERVAL,
    "train.diagnostics_every": _INTERVAL,
    "train.skip_spikes": _POSITIVE,
    "train.sample_every": _INTERVAL,
    "train.eval_tasks_limit": Range(1, 10**15),
    "train.lora_rank": Range(0, 4096),
    "train.lora_alpha": _POSITIVE,
    "train.epochs": Range(0, 10**6, "(]"),
    "train.minutes": Range(0, 10**6, "(]"),
    "mesh.data": _DEVICES,
    "mesh.fsdp": _DEVICES,
    "mesh.tensor": _DEVICES,
}


def require_within(prefix: str, section: Any) -> None:
    """Checks each number and list of a section, among them its extensions' keys."""
    values = dict(vars(section))
    extra = dict(values.pop("extra", ()))
    for name, value in (values | extra).items():
        key, entries = prefix + name, value if isinstance(value, tuple | list) else [value]
        require(len(entries) <= LONGEST_LIST, f"{key} has {len(entries):,} entries. Give at most {LONGEST_LIST:,}.")
        for entry in entries:
            if limits := _OF_AN_EXTENSION.get(type(entry)) if name in extra else entry is not None and RANGES.get(key):
                limits.require(key, entry)

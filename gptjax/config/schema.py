"""Turns plain nested settings into the typed `Config`, and computes the derived ones."""

import dataclasses
import json
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gptjax.config import auto, extensions, limits
from gptjax.config.data import DataConfig
from gptjax.config.extensible import Extensible
from gptjax.config.model import ModelConfig
from gptjax.config.training import MeshConfig, OptimizerConfig, TrainConfig
from gptjax.system.errors import Error, did_you_mean, require

Section = TypeVar("Section")
# No setting, but a record of which settings came from flags. A ConfigDict keeps it as an attribute, out of sight.
OVERRIDDEN = "overridden"


@dataclass(frozen=True)
class Config:
    seed: int = 0
    """Decides the initial weights, the order of the data, and dropout."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    overridden: tuple[str, ...] = field(default=(), kw_only=True, compare=False, repr=False)  # Until it is resolved.
    automatic: tuple[str, ...] = field(default=(), kw_only=True, repr=False)  # Those keys hold their defaults for now.

    def __post_init__(self) -> None:
        limits.require_within("", self)

    @property
    def sequence_length(self) -> int:
        return self.train.sequence_length or self.model.context_length

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.sequence_length


def resolve(config: Config) -> Config:
    """Fills in every setting that follows from others. Call it after all overrides."""
    model, data, optimizer, train = config.model, config.data, config.optimizer, config.train
    if unsized := auto.unsized(config.automatic):
        raise Error(
            f"{unsized[0]} is auto, and only `train` and `plan` choose it, given --minutes. "
            "Give that, or a number, or a config with a depth, such as modern:4."
        )
    require(
        config.sequence_length <= model.context_length,
        f"train.sequence_length={train.sequence_length} exceeds model.context_length={model.context_length}. "
        "Lower it, or leave it unset.",
    )
    length, block = config.sequence_length, train.attention_block
    require(
        config.tokens_per_step <= limits.MOST_TOKENS_A_STEP,
        f"train.batch_size={train.batch_size} sequences of {length:,} tokens exceed the limit of "
        f"{limits.MOST_TOKENS_A_STEP:,} tokens a step. Lower either.",
    )
    require(
        not block or length <= block * limits.MOST_BLOCKS_A_SEQUENCE,
        f"train.attention_block={block} cuts {length:,} tokens into over {limits.MOST_BLOCKS_A_SEQUENCE:,} blocks. "
        "Raise it, or leave it unset.",
    )
    optimizer = fitted_warmup(optimizer, train.steps)
    if data.fit_to_run and data.max_tokens is None:
        # One sequence more, for the last target and for the shift of the windows.
        data = replace(data, max_tokens=train.steps * config.tokens_per_step + config.sequence_length + 1)
    train = replace(train, sequence_length=config.sequence_length)
    used: dict[str, Any] = {"model": with_sizes(model), "optimizer": optimizer, "train": train}
    used = {name: _without_unused_keys(name, section) for name, section in used.items()}
    return replace(config, data=data, overridden=(), **used)


def with_sizes(model: ModelConfig) -> ModelConfig:
    return replace(model, num_kv_heads=model.kv_heads, head_dim=model.head_width, d_ff=model.mlp_width)


def fitted_warmup(optimizer: OptimizerConfig, steps: int) -> OptimizerConfig:
    return optimizer if optimizer.warmup_steps < steps else replace(optimizer, warmup_steps=steps // 10)


def _without_unused_keys(name: str, section: Extensible) -> Any:
    """So that a run needs no extension that it does not use."""
    used = extensions.own_keys(name, vars(section))
    return replace(section, extra=tuple(pair for pair in section.extra if pair[0] in used))


def build(section: type[Section], values: Any, prefix: str = "") -> Section:
    """A dataclass from a dict or ConfigDict. Unknown keys and wrong types are refused by name."""
    if isinstance(values, section):
        return values
    if not hasattr(values, "items"):
        name = prefix.rstrip(".") or "A config"
        raise Error(f"{name} should hold settings, not {values!r}. Start from gptjax.load_config().")
    home, unknown = prefix.rstrip("."), []
    defaults, kinds = extensions.own_keys(home, values), _key_types(section, home)
    # An extension that is not imported is the better message than the keys that it would have brought.
    for kind, key in reversed(extensions.KEYS.items()):
        if (name := key.removeprefix(prefix)) in values and name not in defaults:
            extensions.require_known(kind, convert(key, values[name], str))
    for key in extensions.LATER_KEYS.get(home, ()):
        if key in defaults:  # A config starts out with our default there, which stands for theirs.
            values = {k: v for k, v in values.items() if k != key or v != getattr(section, key)}
    kinds |= {key: type(default) for key, default in defaults.items()}
    checked: dict[str, Any] = {OVERRIDDEN: keys} if (keys := getattr(values, f"_{OVERRIDDEN}", None)) else {}
    for key, value in values.items():
        if dataclasses.is_dataclass(kinds.get(key)):
            checked[key] = build(kinds[key], value, f"{prefix}{key}.")
            given = value.items() if hasattr(value, "items") else ()
            if left := [f"{key}.{name}" for name, each in given if auto.is_auto(f"{key}.{name}", each)]:
                checked["automatic"] = (*checked.get("automatic", ()), *left)
        elif auto.is_auto(f"{prefix}{key}", value):
            checked |= {key: auto.STAND_INS[prefix + key]} if prefix + key in auto.STAND_INS else {}
        elif key in kinds:
            checked[key] = convert(f"{prefix}{key}", value, kinds[key])
        else:
            unknown.append(key)
    if unknown:
        raise unknown_key(f"{prefix}{unknown[0]}")
    checked, fields = defaults | checked, typing.get_type_hints(section)
    ours = {key: value for key, value in checked.items() if key in fields}
    extra = sorted((key, value) for key, value in checked.items() if key in defaults or key not in ours)
    return section(**ours, **({"extra": tuple(extra)} if extra else {}))


def as_dict(section: Any) -> dict[str, Any]:
    """The nested plain settings that `build` takes."""
    values = {key: as_dict(value) if dataclasses.is_dataclass(value) else value for key, value in vars(section).items()}
    extra = values.pop("extra", ())
    for home, _, name in (key.partition(".") for key in values.pop("automatic", ())):
        values[home][name] = auto.AUTO
    return {key: value for key, value in values.items() if key != OVERRIDDEN or value} | dict(extra)


def flatten(config: Config | dict[str, Any]) -> dict[str, Any]:
    """Every setting by its dotted key, of a config or of its nested plain form."""
    flat: dict[str, Any] = {}
    for name, value in (config if isinstance(config, dict) else as_dict(config)).items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    flat.pop(OVERRIDDEN, None)
    return flat


def key_types() -> dict[str, Any]:
    top = _key_types(Config, "").items()
    return flatten({name: _key_types(kind, name) if dataclasses.is_dataclass(kind) else kind for name, kind in top})


def _key_types(section: Any, name: str) -> dict[str, Any]:
    kinds, own = typing.get_type_hints(section), extensions.own_keys(name)
    for key in own:
        taken = (key in kinds or hasattr(section, key)) and key not in extensions.LATER_KEYS.get(name, ())
        require(not taken, f"An extension adds the key {name}.{key}, which gptjax has already. Rename it there.")
    for hidden in ("extra", "automatic"):
        kinds.pop(hidden, None)
    return kinds | {key: type(default) for key, default in own.items() if key not in kinds}


def unknown_key(key: str) -> Error:
    known = list(key_types())
    # The right name in the wrong section is a better guess than a similar name.
    moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {' or '.join(moved)}?" if moved else did_you_mean(key, known)
    return Error(f"There is no config key {key}.{hint or ' gptjax.default_config() has them all.'}")


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as the key's type. Text is parsed, as it comes from a flag."""
    options = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(None) in options and (value is None or (isinstance(value, str) and value in _NONES)):
        return None
    wanted = [option for option in options if option is not type(None)]
    # Text last, since it would take anything.
    for option in sorted(wanted, key=lambda option: option is str):
        try:
            return _convert(key, value, option, only_choice=len(wanted) == 1)
        except (ValueError, OverflowError):
            continue
    expected = " or ".join(_TYPE_NAMES.get(option, "a list") for option in wanted)
    raise Error(f"{key}={reprlib.repr(value)} should be {expected}.")


_NONES = ("None", "none", "null")
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def _convert(key: str, value: Any, kind: Any, only_choice: bool) -> Any:
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]
        if isinstance(value, str):
            value = _parse_list(value, item, only_choice)
        if isinstance(value, list | tuple):
            return tuple(convert(key, entry, item) for entry in value)
    elif kind is bool:
        if str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
    elif kind is str:
        if isinstance(value, str):
            return value
    elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if kind is float and math.isfinite(number):
            return number
        if kind is int and number.is_integer():  # So 1e6 counts as a whole number.
            return int(number)
    raise ValueError(value)


def _parse_list(text: str, item: Any, only_choice: bool) -> list[Any]:
    """A JSON list; failing that, numbers between commas, or one text."""
    try:
        if isinstance(parsed := json.loads(text), list):
            return parsed
    except (ValueError, RecursionError):
        pass
    if not only_choice:
        raise ValueError(text)
    return [text] if item is str else text.split(",")


def apply_overrides(values: Any, overrides: Mapping[str, Any]) -> None:
    """Sets dotted keys in a ConfigDict, for `build` to parse."""
    known, before = key_types(), _taken_keys(values)
    for key, value in overrides.items():
        if key not in known:
            raise unknown_key(key)
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    values[OVERRIDDEN] = tuple(dict.fromkeys([*values.get(OVERRIDDEN, ()), *overrides]))
    for key in before - _taken_keys(values) - set(overrides):  # Its extension is gone, and its value must go too.
        section, _, name = key.rpartition(".")
        values[section][name] = flatten(Config())[key]


def _taken_keys(values: Any) -> set[str]:
    """Those of our keys that belong to the extensions which `values` choose."""
    later = extensions.LATER_KEYS.items()
    return {f"{home}.{key}" for home, keys in later for key in keys if key in extensions.own_keys(home, values[home])}

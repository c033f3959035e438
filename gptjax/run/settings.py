"""Settles a run's config: from what was asked, the stored run, the model that it starts from, and its data."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gptjax.config import Config, ModelConfig, as_dict, build, extensions, resolve
from gptjax.config.model import ROPE_SCALING_KEYS
from gptjax.data import require_tokenizer
from gptjax.model import build_model
from gptjax.run.choosing import require_choosable
from gptjax.system import console
from gptjax.system.errors import require
from gptjax.training.trainable import lora_rank

if TYPE_CHECKING:
    from gptjax.storage.stored import StoredModel

# A trained model can run with other values of these, and of its extensions' keys, as long as its weights still fit.
ADAPTABLE = (
    *("dropout", "context_length", "sliding_window", "window_pattern", "rope_theta", "norm_eps", "logit_cap"),
    *ROPE_SCALING_KEYS,
)
ADAPTABLE_PARTS = ("block", "attention", "mlp")


def inherit(config: Config, stored: Config | None, source: "StoredModel | None") -> Config:
    """With what the source model and the stored run decide. It is not yet resolved, as `resume` needs it."""
    model, data, train = config.model, config.data, config.train
    require(
        source or not lora_rank(config),
        f"train.lora_rank={train.lora_rank} tunes a trained model. Name one in train.init_from, or leave the rank out.",
    )
    require_choosable(config)
    if not stored or data.tokenizer != stored.data.tokenizer:
        require_tokenizer(config, source.tokenizer if source else None)
    if source:  # Its architecture, with this config's sequence length.
        model = _adapted(source.config, config)
        length = train.sequence_length or min(config.sequence_length, model.context_length)
        train = replace(train, sequence_length=length)
        described = replace(config.model, dropout=0.0) != ModelConfig()
        replaced = ", ".join(f"model.{key}" for key in _differences(config.model, model) if described)
        console.note(
            f"The model and its tokenizer are those of train.init_from: {model.num_layers} layers, width "
            f"{model.d_model}, context {model.context_length}."
            + f" It replaces the config's {replaced}."
            * bool(replaced)
        )
    if stored and data.fit_to_run and data.max_tokens is None:  # More steps must not change the data.
        data = replace(data, max_tokens=stored.data.max_tokens)
    return replace(config, model=model, data=data, train=train)


def _adapted(source: ModelConfig, config: Config) -> ModelConfig:
    """Each override is applied or refused. A config file describes some other model, and gives only its dropout and
    any block or window.
    """
    asked, theirs = config.model, as_dict(source)
    flags = {key: value for key, value in _differences(asked, source).items() if f"model.{key}" in config.overridden}
    for key, value in flags.items():
        require(
            key in (*ADAPTABLE, *ADAPTABLE_PARTS, *extensions.own_keys("model")),
            f"model.{key}={value} cannot apply to the trained model in train.init_from, which has "
            f"model.{key}={theirs.get(key)}. Leave one of the two out.",
        )
    switches = {key: extensions.setting(asked, key) for key in ("block", "sliding_window", "window_pattern")}
    changes = {key: value for key, value in switches.items() if value != getattr(ModelConfig, key)} | flags
    changes |= {key: getattr(asked, key) for key in extensions.own_keys("model", changes)}
    model = build(ModelConfig, theirs | changes | {"dropout": asked.dropout}, "model.")

    # A shorter context keeps the first rows of the table of positions.
    shortened = replace(source, context_length=min(model.context_length, source.context_length))
    if named := [f"model.{key}={value}" for key, value in changes.items() if value != theirs.get(key)]:
        specs = [build_model(each).specs() for each in (model, shortened, source)]
        require(
            specs[0] == specs[1] and specs[1]["blocks"] == specs[2]["blocks"],
            f"{' with '.join(sorted(named, reverse=True))} declares other weights than the model in train.init_from "
            "has. Leave one out.",
        )
    return model


def _differences(asked: ModelConfig, model: ModelConfig) -> dict[str, Any]:
    """The asked values that the model does not have. An unset size stands for what it would be there."""
    unset = {"num_kv_heads": model.num_heads, "head_dim": model.d_model // model.num_heads, "d_ff": 4 * model.d_model}
    unset, has = unset | {"vocab_size": model.vocabulary}, as_dict(model)
    return {
        key: value
        for key, value in as_dict(asked).items()
        if (value or unset.get(key, value)) != (has.get(key) or unset.get(key, has.get(key)))
    }


def settle(asked: Config, vocab_size: int = 1) -> Config:
    """Resolves what `inherit` gave. Until the data is prepared, the vocabulary is the smallest there can be."""
    model = asked.model if asked.train.init_from else replace(asked.model, vocab_size=vocab_size)
    return resolve(replace(asked, model=model))

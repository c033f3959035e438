"""Settles a run's config: from what was asked, the stored run, the model that it starts from, and its data."""

from dataclasses import replace

from gptjax.config import Config, ModelConfig, as_dict, build, extensions, resolve
from gptjax.model import build_model
from gptjax.system.errors import require


def inherit(config: Config, stored: Config | None, source: ModelConfig | None) -> Config:
    """With what the source model and the stored run decide. It is not yet resolved, as `resume` needs it."""
    model, data, train = config.model, config.data, config.train
    if source:  # Its architecture, with this config's sequence length.
        model = _adapted(source, model)
        length = train.sequence_length or min(config.sequence_length, source.context_length)
        train = replace(train, sequence_length=length)
    if stored and data.fit_to_run and data.max_tokens is None:  # More steps must not change the data.
        data = replace(data, max_tokens=stored.data.max_tokens)
    return replace(config, model=model, data=data, train=train)


def _adapted(source: ModelConfig, asked: ModelConfig) -> ModelConfig:
    """With the asked dropout, and any asked block or window: a model's weights can run in another of those."""
    switches = {key: extensions.setting(asked, key) for key in ("block", "sliding_window", "window_pattern")}
    changes = {key: value for key, value in switches.items() if value != getattr(ModelConfig, key)}
    changes |= {key: getattr(asked, key) for key in extensions.own_keys("model", changes)}
    model = build(ModelConfig, as_dict(source) | changes | {"dropout": asked.dropout}, "model.")
    require(
        model.block == source.block or build_model(model).specs() == build_model(source).specs(),
        f"model.block={model.block} declares other weights than the model in train.init_from has. Leave one out.",
    )
    return model


def settle(asked: Config, vocab_size: int = 1) -> Config:
    """Resolves what `inherit` gave. Until the data is prepared, the vocabulary is the smallest there can be."""
    model = asked.model if asked.train.init_from else replace(asked.model, vocab_size=vocab_size)
    return resolve(replace(asked, model=model))

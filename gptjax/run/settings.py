"""Settles a run's config: from what was asked, the stored run, the model that it starts from, and its data."""

from dataclasses import replace

from gptjax.config import Config, ModelConfig, resolve


def inherit(config: Config, stored: Config | None, source: ModelConfig | None) -> Config:
    """With what the source model and the stored run decide. It is not yet resolved, as `resume` needs it."""
    model, data, train = config.model, config.data, config.train
    if source:  # Its architecture, with this config's dropout and sequence length.
        model = replace(source, dropout=model.dropout)
        length = train.sequence_length or min(config.sequence_length, source.context_length)
        train = replace(train, sequence_length=length)
    if stored and data.fit_to_run and data.max_tokens is None:  # More steps must not change the data.
        data = replace(data, max_tokens=stored.data.max_tokens)
    return replace(config, model=model, data=data, train=train)


def settle(asked: Config, vocab_size: int = 1) -> Config:
    """Resolves what `inherit` gave. Until the data is prepared, the vocabulary is the smallest there can be."""
    model = asked.model if asked.train.init_from else replace(asked.model, vocab_size=vocab_size)
    return resolve(replace(asked, model=model))

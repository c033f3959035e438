"""Keys that came after the first release, and how work that was stored without them goes on as it began."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gptjax.config.data import DataConfig
from gptjax.config.schema import Config, flatten

EARLIER = {"data.reading_rules": 1, "data.packing": "stream"}
"""What a stored config means by lacking one of these. Any other key that it lacks is at its default."""

_FIRST_DATA_KEYS = (
    *("source", "mixture", "weights", "val_source", "val_fraction", "max_tokens", "max_val_tokens", "fit_to_run"),
    *("format", "encoding", "text_field", "prompt_field", "csv_quotes", "skip_broken"),
    *("tokenizer", "vocab_size", "sample_chars", "document_masks", "tfds_dir", "workers", "cache_gb"),
)


def lacking(settings: dict[str, Any]) -> set[str]:
    """Of stored settings, nested or by dotted key."""
    return EARLIER.keys() - flatten(settings).keys()


def as_earlier(config: Config, keys: Iterable[str]) -> Config:
    """With the earlier value of each of `keys`, unless the config asks for a value of its own."""
    for key in set(keys) - set(config.overridden):
        home, _, name = key.partition(".")
        if getattr(section := getattr(config, home), name) == getattr(type(section), name):
            config = replace(config, **{home: replace(section, **{name: EARLIER[key]})})
    return config


def first_and_later(data: DataConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first release's settings, and the later ones that make a difference. Hashes of old work need them apart."""
    later = {
        key: value
        for key, value in vars(data).items()
        if key not in (*_FIRST_DATA_KEYS, "val_sets") and value != EARLIER.get(f"data.{key}", getattr(DataConfig, key))
    }
    return {key: getattr(data, key) for key in _FIRST_DATA_KEYS}, later

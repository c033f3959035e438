"""Checks the options that `generate`, `stream` and `chat` share."""

from collections.abc import Sequence
from typing import Any

from gptjax.inference.sampling import Sampler
from gptjax.system.errors import require, require_count

MOST_NEW_TOKENS = 10_000_000


def check_options(
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    stop: str | Sequence[str] | None,
    seed: int | None,
    repetition_penalty: float | None,
) -> tuple[Sampler, list[str]]:
    """The sampler and the stop strings that they stand for."""
    require_count("max_new_tokens", max_new_tokens, least=0)
    require(max_new_tokens <= MOST_NEW_TOKENS, f"max_new_tokens must be at most {MOST_NEW_TOKENS:,}.")
    stops = [] if stop is None else as_texts(stop)
    require(all(stops), "A stop string is empty, so it would end every sample at once. Leave it out.")
    return Sampler.create(temperature, top_k, top_p, seed, repetition_penalty), stops


def as_texts(given: Any) -> list[str]:
    texts = list(given) if hasattr(given, "__iter__") and not isinstance(given, str | bytes) else [given]
    for text in texts:
        require(isinstance(text, str), f"Give text or a list of texts, not {type(text).__name__}.")
    return texts

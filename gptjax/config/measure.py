"""How a run measured its validation loss. It stays with the model, so that evaluation can measure alike."""

from dataclasses import dataclass
from typing import Any, Self

from gptjax.config.schema import Config, build
from gptjax.config.training import DTYPES
from gptjax.system.errors import Error, require, require_choice

_KEY = "gptjax_validation"  # In an export's config.json.


@dataclass(frozen=True)
class Measure:
    window: int
    document_masks: bool
    eval_tokens: int
    final_eval_tokens: int
    dtype: str
    objective: str
    data: str | None
    """The fingerprint of the run's prepared data."""
    workdir: str | None = None
    """Where the rest of the run's settings are. An export has none."""
    packing: str | None = "stream"

    def __post_init__(self) -> None:
        require(min(self.window, self.eval_tokens, self.final_eval_tokens) > 0, "A validation's sizes are 1 or more.")
        require_choice("dtype", self.dtype, DTYPES)

    @classmethod
    def of(cls, config: Config, data: str | None, workdir: str) -> Self:
        train, masks = config.train, config.data.document_masks
        sizes = train.eval_tokens, train.final_eval_tokens
        return cls(
            config.sequence_length, masks, *sizes, train.dtype, train.objective, data, workdir, config.data.packing
        )


def as_settings(measure: Measure | None) -> dict[str, Any]:
    """What an export adds to its config.json."""
    return {_KEY: {key: value for key, value in vars(measure).items() if key != "workdir"}} if measure else {}


def from_settings(settings: dict[str, Any], name: str) -> Measure | None:
    try:
        return build(Measure, settings[_KEY] | {"workdir": None}) if _KEY in settings else None
    except (Error, TypeError):
        raise Error(f"{_KEY} in the config.json of {name} is not as gptjax wrote it. Delete that key.") from None

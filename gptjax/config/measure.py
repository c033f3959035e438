"""How a run measured its validation loss. It stays with the model, so that evaluation can measure alike."""

from dataclasses import dataclass
from typing import Self

from gptjax.config.schema import Config
from gptjax.config.training import DTYPES
from gptjax.system.errors import require, require_choice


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

    def __post_init__(self) -> None:
        require(min(self.window, self.eval_tokens, self.final_eval_tokens) > 0, "A validation's sizes are 1 or more.")
        require_choice("dtype", self.dtype, DTYPES)

    @classmethod
    def of(cls, config: Config, data: str | None, workdir: str) -> Self:
        train, masks = config.train, config.data.document_masks
        sizes = train.eval_tokens, train.final_eval_tokens
        return cls(config.sequence_length, masks, *sizes, train.dtype, train.objective, data, workdir)

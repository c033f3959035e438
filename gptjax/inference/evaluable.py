"""What evaluation needs of a `LanguageModel`, which calls it and so cannot be imported by it."""

from collections.abc import Sequence
from typing import Any, Protocol

from gptjax.config import ModelConfig
from gptjax.config.measure import Measure
from gptjax.data import Tokenizer
from gptjax.model import Model, Params


class Evaluable(Protocol):
    config: ModelConfig
    tokenizer: Tokenizer
    params: Params
    model: Model
    measure: Measure | None

    @property
    def window(self) -> int: ...

    @property
    def causal_model(self) -> Model: ...

    @property
    def start_tokens(self) -> list[int]: ...

    @property
    def opening_token(self) -> int: ...

    def generate(self, prompt: Sequence[str], max_new_tokens: int = ..., **options: Any) -> list[str]: ...

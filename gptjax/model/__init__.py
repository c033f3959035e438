"""The Flax Linen modules: gpt.py is the model, and the rest is what it is written with. No other part knows Flax."""

from gptjax.config import ModelConfig
from gptjax.model.base import Model
from gptjax.model.execution import Execution
from gptjax.model.gpt import GPT, Layer
from gptjax.model.toy import Toy
from gptjax.model.weights import Params, WeightSpec, count_parameters
from gptjax.ops.cache import Cache

__all__ = ["GPT", "Cache", "Execution", "Layer", "Model", "Params", "WeightSpec", "build_model", "count_parameters"]

MODELS: dict[str, type[Model]] = {"gpt": GPT, "toy": Toy}


def build_model(config: ModelConfig, execution: Execution | None = None) -> Model:
    return MODELS[config.architecture](config, execution or Execution())

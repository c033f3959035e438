"""Train, measure and sample GPT language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from gptjax.errors import Error as Error

if TYPE_CHECKING:
    from gptjax.api import fit_scaling_law as fit_scaling_law
    from gptjax.api import plan as plan
    from gptjax.api import prepare as prepare
    from gptjax.api import report as report
    from gptjax.api import size_model as size_model
    from gptjax.api import sweep as sweep
    from gptjax.api import train as train
    from gptjax.config import default_config as default_config
    from gptjax.config import load_config as load_config
    from gptjax.data import Batch as Batch
    from gptjax.extensions import register as register
    from gptjax.gpu_compiler import gpu_devices as gpu_devices
    from gptjax.hardware import tpu_devices as tpu_devices
    from gptjax.hosts import connect as connect
    from gptjax.inference import LanguageModel as LanguageModel
    from gptjax.inference import load as load
    from gptjax.research.check import check as check
    from gptjax.runtime import configure as configure
    from gptjax.training.objective import Objective as Objective
    from gptjax.training.outcome import Diverged as Diverged
    from gptjax.training.outcome import Interrupted as Interrupted
    from gptjax.training.trainer import Trainer as Trainer

__version__ = "0.1.0"

# Importing JAX takes seconds, so each name is imported when it is first used.
_HOMES = {
    "Batch": "data",
    "Diverged": "training.outcome",
    "Interrupted": "training.outcome",
    "LanguageModel": "inference",
    "Objective": "training.objective",
    "Trainer": "training.trainer",
    "check": "research.check",
    "configure": "runtime",
    "connect": "hosts",
    "default_config": "config",
    "fit_scaling_law": "api",
    "gpu_devices": "gpu_compiler",
    "load": "inference",
    "load_config": "config",
    "plan": "api",
    "prepare": "api",
    "register": "extensions",
    "report": "api",
    "size_model": "api",
    "sweep": "api",
    "tpu_devices": "hardware",
    "train": "api",
}
__all__ = ["Error", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gptjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gptjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

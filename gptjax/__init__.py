"""Train, measure and sample GPT language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from gptjax.system.errors import Error as Error
from gptjax.system.errors import Outage as Outage
from gptjax.system.version import __version__ as __version__

if TYPE_CHECKING:
    from gptjax.api import dry_run as dry_run
    from gptjax.api import fit_scaling_law as fit_scaling_law
    from gptjax.api import inspect as inspect
    from gptjax.api import plan as plan
    from gptjax.api import prepare as prepare
    from gptjax.api import report as report
    from gptjax.api import size_model as size_model
    from gptjax.api import stored_config as stored_config
    from gptjax.api import sweep as sweep
    from gptjax.api import train as train
    from gptjax.config import default_config as default_config
    from gptjax.config import load_config as load_config
    from gptjax.config.catalogue import list_configs as list_configs
    from gptjax.config.extensions import register as register
    from gptjax.data import Batch as Batch
    from gptjax.inference import LanguageModel as LanguageModel
    from gptjax.inference import load as load
    from gptjax.model import Layer as Layer
    from gptjax.ops.cross_entropy import Head as Head
    from gptjax.research.check.checks import check as check
    from gptjax.run.outcome import Diverged as Diverged
    from gptjax.run.outcome import Interrupted as Interrupted
    from gptjax.run.trainer import Trainer as Trainer
    from gptjax.system.gpu_compiler import gpu_devices as gpu_devices
    from gptjax.system.hardware import tpu_devices as tpu_devices
    from gptjax.system.hosts import connect as connect
    from gptjax.system.runtime import configure as configure
    from gptjax.training.objective import Objective as Objective

# Importing JAX takes seconds, so each name is imported when it is first used.
_HOMES = {
    "Batch": "data",
    "Diverged": "run.outcome",
    "Head": "ops.cross_entropy",
    "Interrupted": "run.outcome",
    "LanguageModel": "inference",
    "Layer": "model",
    "Objective": "training.objective",
    "Trainer": "run.trainer",
    "check": "research.check.checks",
    "configure": "system.runtime",
    "connect": "system.hosts",
    "default_config": "config",
    "dry_run": "api",
    "fit_scaling_law": "api",
    "gpu_devices": "system.gpu_compiler",
    "inspect": "api",
    "list_configs": "config.catalogue",
    "load": "inference",
    "load_config": "config",
    "plan": "api",
    "prepare": "api",
    "register": "config.extensions",
    "report": "api",
    "size_model": "api",
    "stored_config": "api",
    "sweep": "api",
    "tpu_devices": "system.hardware",
    "train": "api",
}
__all__ = ["Error", "Outage", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gptjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gptjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

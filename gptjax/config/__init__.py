"""Settings: a ConfigDict at the edge, frozen and validated dataclasses inside."""

from gptjax.config.data import DataConfig
from gptjax.config.loading import ConfigFile, default_config, load_config
from gptjax.config.model import ModelConfig
from gptjax.config.schema import Config, as_dict, build, flatten, resolve
from gptjax.config.training import MeshConfig, OptimizerConfig, TrainConfig

__all__ = [
    "Config",
    "ConfigFile",
    "DataConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "TrainConfig",
    "as_dict",
    "build",
    "default_config",
    "flatten",
    "load_config",
    "resolve",
]

"""Finds a config file, runs it, and applies overrides."""

import inspect
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from gptjax.config import extensions
from gptjax.config.schema import OVERRIDDEN, Config, apply_overrides, as_dict, build
from gptjax.system.errors import Error, did_you_mean, require


def default_config() -> ConfigDict:
    """Every setting at its default. A config file starts from this and states what differs."""
    return to_config_dict(Config())


def load_config(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A config by its path or shipped name, with an optional `:variant`, and `overrides` by dotted key."""
    return ConfigFile(name).load(overrides)


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries them inside the package; a checkout keeps them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


class ConfigFile:
    """A Python file with `get_config()`, or `get_config(variant)` and the tuple `VARIANTS`."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        text, self.variant = os.fspath(name), None
        stem, colon, variant = text.rpartition(":")
        if colon and not Path(text).is_file() and not Path(variant).suffix:
            text, self.variant = stem, variant
        shipped = shipped_configs()
        self.path = shipped.get(text, Path(text).expanduser())
        require(
            self.path.is_file(),
            f"There is no config file {text}.{did_you_mean(Path(text).stem, shipped)} "
            f"Give a file's path, or one of: {', '.join(shipped)}.",
        )
        self._module = self._run(runpy.run_path, str(self.path))
        require(callable(self._module.get("get_config")), f"{self.path} must define get_config().")
        self.variants: tuple[str, ...] = tuple(self._module.get("VARIANTS", ()))

    @property
    def default_workdir(self) -> str:
        return f"runs/{self.path.stem}" + ("" if self.variant in (None, "full") else f"-{self.variant}")

    def load(self, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
        values = self._run(self._module["get_config"], *self._arguments())
        require(isinstance(values, ConfigDict), f"get_config() in {self.path} must return its ConfigDict.")
        config = default_config()
        self._run(config.update, values.to_dict())
        apply_overrides(config, overrides or {})
        return to_config_dict(build(Config, config))

    def sweep(self) -> list[dict[str, Any]] | None:
        """The list of overrides that the file's `get_sweep()` returns, if it has one."""
        return self._run(lambda: list(self._module["get_sweep"]())) if "get_sweep" in self._module else None

    def _arguments(self) -> list[str]:
        parameters = list(inspect.signature(self._module["get_config"]).parameters.values())
        known = self.variants or (() if parameters else ("full",))
        if self.variant is not None and known and self.variant not in known:
            raise Error(f"{self.path.name} has no variant {self.variant!r}. It has: {', '.join(known)}.")
        if not parameters or (self.variant is None and parameters[0].default is not inspect.Parameter.empty):
            return []
        return [self.variant or "full"]

    def _run(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Error:
            raise
        except Exception as error:
            raise Error(f"The config failed in {extensions.failure_in(self.path, error)}") from error


def to_config_dict(config: Config) -> ConfigDict:
    # `build` checks keys and types, with better messages than ConfigDict's own.
    result = ConfigDict(type_safe=False)
    values = as_dict(config)
    object.__setattr__(result, f"_{OVERRIDDEN}", values.pop(OVERRIDDEN, ()))
    for name, value in values.items():
        result[name] = ConfigDict(value, type_safe=False) if isinstance(value, dict) else value
    return result

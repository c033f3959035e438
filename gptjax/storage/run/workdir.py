"""A run's work directory: its config, record, tokenizer and checkpoints."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, as_dict, build
from gptjax.data import Tokenizer, load_tokenizer
from gptjax.model import Params, build_model
from gptjax.storage.stored import on_one_device
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, read_json, write_json

if TYPE_CHECKING:
    from gptjax.storage.run.checkpoints import Checkpoints

FORMAT_VERSION = 1
_OUR_NAMES = ("config.json", "run.json", "metrics.jsonl", "tokenizer", "checkpoints")


def is_workdir(path: PathLike) -> bool:
    return all((as_path(path) / name).exists() for name in ("run.json", "config.json"))


class Workdir:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.metrics_path = self.path / "metrics.jsonl"

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        from gptjax.storage.run.checkpoints import Checkpoints  # Orbax takes a second to import.

        return Checkpoints(self.path / "checkpoints")

    def holds_run(self) -> bool:
        """Whether a run has logged or saved anything here. Refuses a folder whose files a run would replace."""
        require(not self.path.exists() or self.path.is_dir(), f"--workdir={self.path} is a file. Name a folder.")
        present = [name for name in _OUR_NAMES if (self.path / name).exists()]
        if present and "run.json" not in present:
            raise Error(
                f"{self.path} is not a run, yet holds {present[0]}, which one would replace. Choose another --workdir."
            )
        if present:
            self.read_record()
        return "metrics.jsonl" in present or "checkpoints" in present

    def write(self, config: Config, tokenizer: Tokenizer | None, record: dict[str, Any]) -> None:
        """The record comes first, to mark the folder as ours, and the config last, to mark it as complete."""
        write_json(self.path / "run.json", record, FORMAT_VERSION)
        if tokenizer is not None:
            if (self.path / "tokenizer").exists():  # From a start that never logged a step.
                (self.path / "tokenizer").rmtree()
            tokenizer.save(self.path / "tokenizer")
        write_json(self.path / "config.json", as_dict(config), FORMAT_VERSION)

    def read_config(self) -> Config:
        return build(Config, self._read("config.json"))

    def read_record(self) -> dict[str, Any]:
        """The data's fingerprint, and the versions and devices of each start."""
        return self._read("run.json")

    def read_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path / "tokenizer")

    def read_params(self, checkpoint: str | int = "latest", shardings: Any = None) -> Params:
        """The weights of the `latest` or `best` checkpoint, or a step's; on one device unless `shardings` say."""
        steps = self.checkpoints.steps()
        require(steps, f"{self.path} has no checkpoint yet. Let it train to its first one.")
        if checkpoint == "best":
            steps = [self.checkpoints.best() or steps[-1]]
        elif checkpoint != "latest":
            kept = ", ".join(map(str, steps))
            steps = [step for step in steps if str(step) == str(checkpoint)]
            require(steps, f"{self.path} has no checkpoint {checkpoint}. Choose latest, best, or one of: {kept}.")

        specs = build_model(self.read_config().model).specs()
        shardings = on_one_device(specs) if shardings is None else shardings
        like = jax.tree.map(
            lambda spec, at: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=at), specs, shardings
        )
        return self.checkpoints.restore_newest({"params": like}, steps)[1]["params"]

    def _read(self, name: str) -> dict[str, Any]:
        content = read_json(self.path / name, FORMAT_VERSION)
        del content["format_version"]
        return content

"""A run's work directory: its config, record, tokenizer and checkpoints."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, as_dict, build
from gptjax.config.earlier import as_earlier, lacking
from gptjax.data import Tokenizer, load_tokenizer
from gptjax.model import Params, build_model
from gptjax.storage.run import originals
from gptjax.storage.run.checkpoints import Checkpoints
from gptjax.storage.run.failures import Pruned
from gptjax.storage.stored import on_one_device
from gptjax.system import console, hosts
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, json_bytes, names_in, parse_json, read_json

FORMAT_VERSION = 1
_OUR_NAMES = ("config.json", "run.json", "metrics.jsonl", "tokenizer", "checkpoints", originals.NAME)
RESTARTING = ".restarting.json"  # There while a run is being set aside.
_LOOKS = 10  # For a checkpoint that lasts until it has been read.


def is_workdir(path: PathLike) -> bool:
    folder = as_path(path)
    return (folder / originals.NAME).exists() or all((folder / name).exists() for name in ("run.json", "config.json"))


class Workdir:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.metrics_path = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._originals = originals.Originals(self.path)
        self._written: dict[str, bytes] = {}

    def holds_run(self) -> bool:
        """Whether a run has logged or saved anything here. Refuses a folder whose files a run would replace."""
        require(not self.path.exists() or self.path.is_dir(), f"--workdir={self.path} is a file. Name a folder.")
        require(
            RESTARTING not in (names := names_in(self.path)),
            f"A restart in {self.path} has set only part of the old run aside. Nothing is lost: give --restart again.",
        )
        present = sorted(names.intersection(_OUR_NAMES), key=_OUR_NAMES.index)
        if present and "run.json" not in present and not self._originals.read():
            raise Error(
                f"{self.path} is not a run, yet holds {present[0]}, which one would replace. Choose another --workdir."
            )
        if present:
            self.read_record()
        return "metrics.jsonl" in present or "checkpoints" in present

    def write(self, config: Config, tokenizer: Tokenizer | None, record: dict[str, Any]) -> None:
        """Without a tokenizer, the stored one stays."""
        files = {"run.json": json_bytes(record, FORMAT_VERSION)}
        with tempfile.TemporaryDirectory(prefix="gptjax-") as folder:
            (tokenizer or self.read_tokenizer()).save(folder)
            files |= {f"tokenizer/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
        self._written = files | {"config.json": json_bytes(as_dict(config), FORMAT_VERSION)}
        self._originals.write(self._written)

    def put_back(self) -> None:
        """Writes again what `write` wrote, if that is gone. No checkpoint opens without it."""
        if not (found := self._originals.read()):
            console.warn(f"the run's files in {self.path} were moved, deleted or damaged, so they are written again.")
            self._originals.write(self._written)
        elif found != self._written:
            raise Error(f"Another run has replaced this one in {self.path}. Give each run a --workdir of its own.")

    def mend(self) -> None:
        """Restores each small file that has changed from its stored copy. Only the run's trainer may call this."""
        files = self._originals.read()
        for name, file in files.items():
            self._originals.differs(name, file)  # For its warning.
        self._originals.write(files)

    def read_config(self) -> Config:
        return as_earlier(build(Config, settings := self.read_settings()), lacking(settings))

    def read_record(self) -> dict[str, Any]:
        """The data's fingerprint, and the versions and devices of each start."""
        return self._read("run.json")

    def read_settings(self) -> dict[str, Any]:
        """The config as it is stored, for which no extension needs to be registered."""
        return self._read("config.json")

    def read_tokenizer(self) -> Tokenizer:
        files = {name: file for name, file in self._originals.read().items() if name.startswith("tokenizer/")}
        if [name for name, file in files.items() if self._originals.differs(name, file)]:
            with tempfile.TemporaryDirectory(prefix="gptjax-") as folder:
                for name, file in files.items():
                    Path(folder, Path(name).name).write_bytes(file)
                return load_tokenizer(folder)
        tokenizer, expected = load_tokenizer(self.path / "tokenizer"), None
        if not files:
            with contextlib.suppress(Error, KeyError):  # The weights need no record.
                expected = self.read_record()["data"]["tokenizer"]
        require(
            expected in (None, tokenizer.fingerprint),
            f"The tokenizer in {self.path} is not the one that it was trained with. Put the run's own tokenizer back.",
        )
        return tokenizer

    def read_params(self, checkpoint: str | int = "latest", shardings: Any = None, specs: Any = None) -> Params:
        """The weights of the `latest` or `best` checkpoint, or a step's; on one device unless `shardings` say."""
        specs = specs or build_model(self.read_config().model).specs()
        shardings = on_one_device(specs) if shardings is None else shardings
        like = jax.tree.map(
            lambda spec, at: jax.ShapeDtypeStruct(spec.shape, jnp.float32, sharding=at), specs, shardings
        )
        for _ in range(_LOOKS):
            with contextlib.suppress(Pruned):
                steps = hosts.on_first(lambda: self.steps_for(checkpoint))
                return self.checkpoints.restore_newest({"params": like}, steps)[1]["params"]
        raise Outage(
            f"The trainer in {self.path} removes its checkpoints faster than they can be read. "
            "Try again, or raise train.keep_checkpoints."
        )

    def steps_for(self, checkpoint: str | int) -> list[int]:
        """The step that a checkpoint's name stands for, after any that may stand in should it be damaged."""
        steps = self.checkpoints.steps()
        require(steps, f"{self.path} has no checkpoint yet. Let it train to its first one.")
        if checkpoint == "best":
            return [self.checkpoints.best() or steps[-1]]
        chosen, kept = [step for step in steps if str(checkpoint) in ("latest", str(step))], ", ".join(map(str, steps))
        require(chosen, f"{self.path} has no checkpoint {checkpoint}. Choose latest, best, or one of: {kept}.")
        return chosen

    def _read(self, name: str) -> dict[str, Any]:
        path, original = self.path / name, self._originals.read().get(name)
        if original is None:
            content = read_json(path, FORMAT_VERSION)
        else:
            self._refuse_later_format(name, original)
            self._originals.differs(name, original)
            content = parse_json(original, path, FORMAT_VERSION)
        del content["format_version"]
        return content

    def _refuse_later_format(self, name: str, original: bytes) -> None:
        """A later gptjax may keep no originals. A file of the same size as ours has had its version flipped."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            found = (self.path / name).read_bytes()
            if len(found) != len(original) and json.loads(found)["format_version"] > FORMAT_VERSION:
                parse_json(found, self.path / name, FORMAT_VERSION)

"""A model's files on a disk, in a bucket or on the Hugging Face Hub, and the safetensors among them."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which safetensors then finds by name.
import numpy as np
import safetensors

from gptjax.data.sources import hub
from gptjax.system.bucket import reaching
from gptjax.system.checksums import checksum
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, is_remote

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class ModelFolder:
    """Files that are not on a disk are fetched when first asked for."""

    def __init__(self, model: str) -> None:
        self.name, self._path = model, as_path(model)
        self._copies: Path | None = None
        self.on_hub = not self._path.exists()
        hint = "Give a work directory, an exported or Hugging Face folder, or a Hub name like openai-community/gpt2."
        require(not self._path.is_file(), f"{model} is a file, but a model is a folder. {hint}")
        require(not self.on_hub or hub.is_hub_name(model), f"There is no model at {model}. {hint}")
        if not self.find("config.json"):
            raise Error(f"{model} has no config.json, so it is not a model. {hint}")

    def find(self, name: str) -> Path | None:
        """A local copy of the file, if there is such a file."""
        if self.on_hub:
            return hub.download_file(self.name, name)
        with reaching(self.name):
            return self._local(name)

    def _local(self, name: str) -> Path | None:
        if not (self._path / name).is_file():
            return None
        if not is_remote(self._path):
            return Path(self._path / name)
        if self._copies is None:
            self._copies = Path(tempfile.mkdtemp(prefix="gptjax-"))
            weakref.finalize(self, shutil.rmtree, self._copies, ignore_errors=True)
        if not (copy := self._copies / name).exists():
            with (self._path / name).open("rb") as source, (self._copies / ".partial").open("wb") as target:
                shutil.copyfileobj(source, target, 2**24)
            (self._copies / ".partial").replace(copy)
        return copy

    def fetch(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise Error(f"{self.name} lacks the file {name}. Copy or download the model again.")
        return path

    def listing(self) -> list[str]:
        return [] if self.on_hub else sorted(path.name for path in self._path.iterdir())


class Tensors:
    """The tensors of some safetensors files. Opening reads only the headers."""

    def __init__(self, folder: ModelFolder, files: Iterable[str], checksums: dict[str, str] | None = None) -> None:
        self._folder, self._checksums = folder, checksums or {}
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in map(folder.fetch, files):
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    header = file.get_slice(name)
                    self._headers[name] = path, tuple(header.get_shape()), header.get_dtype()

    @property
    def names(self) -> set[str]:
        return set(self._headers)

    def expect(self, shapes: dict[str, tuple[int, ...]], harmless: Iterable[str] = ()) -> None:
        """Refuses a missing, misshapen or unforeseen tensor."""
        model, fix = self._folder.name, "The weights may be damaged, or come from another model than config.json."
        if len(files := {path.name for path, _, _ in self._headers.values()}) == 1:
            model = f"{files.pop()} in {model}"
        for name, shape in shapes.items():
            require(name in self._headers, f"{model} lacks the tensor {name}. {fix} Get the model again.")
            found = self._headers[name][1]
            require(found == shape, f"{name} in {model} has shape {found}, where config.json implies {shape}. {fix}")
        if extra := sorted(self.names - set(shapes) - set(harmless)):
            raise Error(f"{model} has the tensor {extra[0]}, which config.json has no use for. {fix}")

    def read(self, name: str, int8: bool = False) -> np.ndarray:
        """As float32, or with `int8` as that."""
        return self.read_raw(name, int8).astype(np.int8 if int8 else np.float32, copy=False)

    def read_raw(self, name: str, int8: bool = False) -> np.ndarray:
        """In the file's own type."""
        path, _, kind = self._headers[name]
        kinds = ("I8",) if int8 else FLOAT_TYPES
        require(kind in kinds, f"{name} in {self._folder.name} is of type {kind}. It must be {' or '.join(kinds)}.")
        with self._open(path) as file:
            tensor = file.get_tensor(name)
        require(
            name not in self._checksums or checksum(tensor) == self._checksums[name],
            f"{path.name} in {self._folder.name} is damaged: {name} does not match its checksum. Copy it again.",
        )
        return tensor

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            # Mapped pages would count as the process's memory, beside the copy that JAX makes.
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise Error(
                f"{path.name} in {self._folder.name} is truncated or damaged ({error}). Copy or download it again."
            ) from None

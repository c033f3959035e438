"""Opens any model (a work directory, an export, a Hugging Face folder or a Hub name), and exports one."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from etils import epath
from safetensors import SafetensorError

from gptjax.data.bucket import reaching
from gptjax.errors import Error, require, require_choice
from gptjax.files import PathLike, as_path, is_remote, read_json
from gptjax.storage.folders import ModelFolder
from gptjax.storage.huggingface import open_hf, write_hf
from gptjax.storage.native import FORMAT, open_native, write_native
from gptjax.storage.stored import StoredModel, Weight, read_from
from gptjax.storage.workdir import Workdir, is_workdir

WRITERS = {"gptjax": write_native, "hf": write_hf}
# What a killed export leaves in a folder, and what macOS's Finder does.
_LITTER = re.compile(r"\..*\.[0-9a-f]{8}\.partial|\.DS_Store")


class Export(NamedTuple):
    path: str
    bytes: int


def open_model(model: PathLike, checkpoint: str | int = "latest") -> StoredModel:
    """Reads the settings and the tokenizer. The weights wait until they are asked for."""
    name = os.fspath(model)
    require(name, "The model's name is empty. Give a folder, or a name on the Hugging Face Hub.")
    with reaching(name):
        if is_workdir(name):
            return _open_run(Workdir(name), checkpoint)
        folder = ModelFolder(name)
        require(checkpoint == "latest", f"{name} is not a work directory, so it has no checkpoint {checkpoint}.")
        settings = read_json(folder.fetch("config.json"))
        return open_native(folder) if settings.get("format") == FORMAT else open_hf(folder, settings)


def _open_run(run: Workdir, checkpoint: str | int) -> StoredModel:
    config, tokenizer = run.read_config().model, run.read_tokenizer()
    require(
        tokenizer.vocab_size == config.vocab_size,
        f"The tokenizer in {run.path} has {tokenizer.vocab_size} tokens, but the model has {config.vocab_size}. "
        "Put the run's own tokenizer back.",
    )
    params = functools.cache(lambda: run.read_params(checkpoint))

    def read(name: str, layer: int | None) -> Weight:
        return read_from(params(), name, layer)

    return StoredModel(config, tokenizer, read, restore=functools.partial(run.read_params, checkpoint))


def export_model(model: StoredModel, out: PathLike, format: str = "gptjax") -> Export:
    """Writes a new folder, or fills an empty one."""
    require_choice("format", format, WRITERS)
    with reaching(out), _whole_or_nothing(out) as folder:
        try:
            WRITERS[format](model, folder)
        except SafetensorError as error:
            raise Error(f"Cannot write the export for {out}: {error}. Check the free space there.") from None
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return Export(str(as_path(out)), size)


@contextlib.contextmanager
def _whole_or_nothing(out: PathLike) -> Iterator[Path]:
    """Yields a folder to write in, whose files become `out` if nothing goes wrong."""
    target = as_path(out)

    def require_vacant() -> None:
        taken = target.exists() and (
            not target.is_dir() or any(not _LITTER.fullmatch(p.name) for p in target.iterdir())
        )
        require(not taken, f"{out} already exists, and an export overwrites nothing. Name a new or empty folder.")

    require_vacant()
    local = None if is_remote(target) else Path(target).resolve()
    # A mount point, the current folder and one that holds litter cannot be swapped for another.
    in_place = local is not None and (local.is_mount() or local == Path.cwd() or any(local.glob(".*")))
    beside = Path(tempfile.gettempdir()) if local is None else local if in_place else local.parent
    staging = beside / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    staging.mkdir(parents=True)
    try:
        yield staging
        require_vacant()
        # A folder without config.json is no model, so that comes last where the folder cannot be renamed.
        files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda p: p.name == "config.json")
        if local is None:
            _upload({path: target / path.relative_to(staging).as_posix() for path in files})
            return
        for path in files:
            path.chmod(staging.stat().st_mode & 0o666)  # safetensors makes its files private.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if in_place:
            for path in sorted(staging.iterdir(), key=lambda p: p.name == "config.json"):
                path.rename(local / path.name)
        else:
            staging.replace(local)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _upload(files: dict[Path, epath.Path]) -> None:
    with contextlib.ExitStack() as undo:
        for path, target in files.items():
            undo.callback(target.unlink, missing_ok=True)
            with path.open("rb") as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, 2**24)
        undo.pop_all()

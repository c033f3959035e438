"""The fingerprint by which a model is known again, wherever it lies."""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

from gptjax.data.corpus import digest
from gptjax.data.sources import hub
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import bucket
from gptjax.system.errors import require
from gptjax.system.files import as_path, is_remote, read_json, split_checkpoint

# Of each tensor, a fingerprint reads so many evenly spaced pieces. Training changes them all.
_PIECES, _PIECE_BYTES = 4, 2**16


def fingerprint(model: str, download: bool = True) -> str | None:
    """From samples of the weights, and None if they cannot be read. Without `download`, the Hub is not asked."""
    try:
        with bucket.reaching(model):
            model, checkpoint = split_checkpoint(model)
            if is_workdir(model):
                return _of_run(Workdir(model), checkpoint or "latest")
            return _of_folder(model, download, _of_samples)
    except Exception:  # Whoever needs its weights gets the reason from reading them.
        return None


def whole_fingerprint(folder: str) -> str:
    """From every byte of the weights in a folder or on the Hub, so that it tells an edited model from its original."""
    return _of_folder(folder, True, _of_every_byte)


def _of_folder(model: str, download: bool, of_file: Callable[[str], str]) -> str:
    if (path := as_path(model)).exists():
        names = [each.name for each in path.iterdir()]
        return _of_files(lambda name: path / name if name in names else None, names, of_file)
    return _of_files(functools.partial(hub.download_file if download else _cached, model), [], of_file)


def _of_every_byte(path: str) -> str:
    with as_path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cached(repository: str, name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, name)
    return path if isinstance(path, str) else None


def _of_run(run: Workdir, checkpoint: str) -> str:
    """A checkpoint's losses, to their last bit, stand for its weights."""
    settings, notes = run.read_settings(), run.checkpoints.notes(run.steps_for(checkpoint)[-1])
    return digest(
        [settings[key] for key in ("seed", "model", "optimizer")], [notes[key] for key in ("step", "loss", "val_loss")]
    )


def _of_files(find: Callable[[str], Any], listing: list[str], of_file: Callable[[str], str]) -> str:
    names = [name for name in listing if name.endswith(".safetensors")]
    if find("model.safetensors"):
        names = ["model.safetensors"]
    elif index := find("model.safetensors.index.json"):
        names = list(set(read_json(index)["weight_map"].values()))
    require(names, "The model has no weights. Copy or download it again.")
    return digest(read_json(find("config.json")), [of_file(str(find(name))) for name in sorted(names)])


def _of_samples(path: str) -> str:
    """A safetensors file is the length of its header, the header, and the tensors."""
    import fsspec

    files = bucket.filesystem() if is_remote(path) else fsspec.filesystem("file")
    base = 8 + int.from_bytes(files.cat_file(path, start=0, end=8), "little")
    header = json.loads(files.cat_file(path, start=8, end=base))
    header.pop("__metadata__", None)
    starts, ends = [], []
    for name in sorted(header):
        first, last = (base + offset for offset in header[name]["data_offsets"])
        for start in range(first, last, max(_PIECE_BYTES, (last - first) // _PIECES)):
            starts.append(start)
            ends.append(min(start + _PIECE_BYTES, last))
    pieces = files.cat_ranges([path] * len(starts), starts, ends, on_error="raise")
    return digest(sorted(header), hashlib.sha256(b"".join(pieces)).hexdigest())

"""The model that a run starts from, and the fingerprint by which a resume and a sweep know it again."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from gptjax.config import Config, extensions
from gptjax.data import Tokenizer, open_corpus
from gptjax.data.corpus import digest
from gptjax.data.preparation.choice import prepared_source
from gptjax.data.sources import hub
from gptjax.model import Params
from gptjax.run.settings import inherit
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import bucket, console, hosts
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, is_remote, read_json, split_checkpoint
from gptjax.training.objective import OWN

if TYPE_CHECKING:
    from gptjax.storage.models import StoredModel

# Of each tensor, a fingerprint reads so many evenly spaced pieces. Training changes them all.
_PIECES, _PIECE_BYTES = 4, 2**16


def open_source(config: Config, workdir: Workdir, stored: Config | None) -> tuple[Config, "StoredModel | None"]:
    """Once the run has a checkpoint it is its own source, and resumes even if the model that it began from is gone."""
    if not (name := config.train.init_from):
        return config, None
    if not (stored and (first := stored.train.init_from) and hosts.on_first(workdir.checkpoints.steps)):
        return _open_first(config, name)
    from gptjax.storage.models import open_for_run

    open_model = functools.partial(open_for_run, data=config.data)
    recorded = hosts.on_first(lambda: workdir.read_record().get("init_from"))
    if recorded is None:  # It began when flags for the model's shape were passed over, and its command must resume it.
        config = replace(config, overridden=())
    if as_path(name) == workdir.path:
        return replace(config, train=replace(config.train, init_from=first)), open_model(workdir.path)
    before = recorded and recorded["fingerprint"]
    now = before and hosts.on_first(lambda: fingerprint(name, download=name != first))
    require(
        not now or now == before,
        f"train.init_from={name} is not the model that the run in {workdir.path} began from: its fingerprint differs. "
        f"To go on with that run, which no longer needs it, set --config.train.init_from={workdir.path}. "
        "To start from the model as it is now, add --restart or give a new --workdir.",
    )
    if not now:
        console.note(f"train.init_from={name} cannot be compared with the model that this run began from.")
    return config, open_model(workdir.path if now or name == first else name)


def _open_first(config: Config, name: str) -> tuple[Config, "StoredModel"]:
    """For a run's first start. Data that the first release prepared for this model keeps the tokenizer of then."""
    from gptjax.storage.models import open_for_run

    data, source = config.data, open_for_run(name, config.data)
    if data.reading_rules > 1 and not data.mixture and prepared_source(data):
        theirs, earlier = open_corpus(data.source).tokenizer.fingerprint, replace(data, reading_rules=1)
        if theirs != source.tokenizer.fingerprint:
            with console.muted():
                first = open_for_run(name, earlier)
            if theirs == first.tokenizer.fingerprint:
                console.warn(
                    f"{data.source} was prepared by gptjax 0.1.0, which left out a start, end or added token of "
                    f"{name}. It is used as it is, with data.reading_rules=1. Preparing its text again is better."
                )
                return replace(config, data=earlier), first
    return config, source


def with_source_model(config: Config) -> tuple[Config, Tokenizer | None]:
    """The config in the shape of `train.init_from`, if that is set, and that model's tokenizer."""
    config, source = _open_first(config, name) if (name := config.train.init_from) else (config, None)
    return inherit(config, None, source), source.tokenizer if source else None


def require_one_source(config: Config, workdir: PathLike) -> None:
    """Refuses a sweep's run if those beside its work directory began from another model of the same name."""
    if not (name := config.train.init_from) or extensions.setting(config.train, "branch_from"):
        return
    for run in runs_in(as_path(workdir).parent):
        recorded = run.read_record().get("init_from")
        if recorded and recorded["name"] == name and recorded["fingerprint"]:
            require(
                fingerprint(name) in (None, recorded["fingerprint"]),
                f"train.init_from={name} has changed since {run.path.name} began from it, so the runs would not "
                "compare. Put that model back, or give the sweep a new --workdir.",
            )
            return  # The others were held to the same one.


def as_begun(config: Config, sweep: PathLike) -> Config:
    """A sweep that began without fingerprints passed over flags for the model's shape, and knows its runs so."""
    runs = runs_in(sweep) if config.train.init_from and config.overridden else ()
    early = any("init_from" not in run.read_record() and run.read_config().train.init_from for run in runs)
    return replace(config, overridden=()) if early else config


def runs_in(folder: PathLike) -> Iterator[Workdir]:
    root = as_path(folder)
    return map(Workdir, filter(is_workdir, sorted(root.iterdir()) if root.is_dir() else ()))


def source_params(source: "StoredModel | None", trainer: Trainer) -> Params | None:
    if not source:
        return None
    shardings = {key: at for key, at in trainer.shardings.params.items() if key != OWN}
    params, length = source.read_params(shardings), trainer.config.model.context_length
    if (name := "position_embedding") in params and length < source.config.context_length:
        params[name] = jax.jit(lambda table_TD: table_TD[:length], out_shardings=shardings[name])(params[name])
    return params


def fingerprint(model: str, download: bool = True) -> str | None:
    """The same wherever the model lies, and None if it cannot be read. Without `download`, the Hub is not asked."""
    try:
        with bucket.reaching(model):
            model, checkpoint = split_checkpoint(model)
            if is_workdir(model):
                return _of_run(Workdir(model), checkpoint or "latest")
            if (path := as_path(model)).exists():
                names = [each.name for each in path.iterdir()]
                return _of_files(lambda name: path / name if name in names else None, names)
            return _of_files(functools.partial(hub.download_file if download else _cached, model), [])
    except Exception:  # Whoever needs its weights gets the reason from reading them.
        return None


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


def _of_files(find: Callable[[str], Any], listing: list[str]) -> str:
    names = [name for name in listing if name.endswith(".safetensors")]
    if find("model.safetensors"):
        names = ["model.safetensors"]
    elif index := find("model.safetensors.index.json"):
        names = list(set(read_json(index)["weight_map"].values()))
    require(names, "It has no weights.")
    return digest(read_json(find("config.json")), [_of_tensors(str(find(name))) for name in sorted(names)])


def _of_tensors(path: str) -> str:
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

"""A LoRA run's model. Its checkpoints hold only what trained, so its base is found, checked and merged in."""

import fnmatch
import os
import shlex
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gptjax.config import Config, extensions
from gptjax.data.corpus import digest
from gptjax.model import Params, WeightSpec, build_model
from gptjax.model.weights import by_name
from gptjax.ops.low_rank import LowRank
from gptjax.storage.fingerprints import whole_fingerprint
from gptjax.storage.folders import ModelFolder
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.storage.stored import on_one_device
from gptjax.system.bucket import reaching
from gptjax.system.checksums import checksum
from gptjax.system.errors import Error, Outage
from gptjax.system.files import as_path, is_remote, split_checkpoint
from gptjax.training.trainable import adapted, replaced, saved, with_factor_specs


class Base(NamedTuple):
    """As `base` in run.json. It still holds once a run has trained on, or the Hub has a newer model of that name."""

    path: str  # For a model on the Hub, its copy in the cache.
    step: int | None  # If it is a run.
    hub_name: str | None
    relative_path: str | None  # From the work directory, in case the two move together.
    fingerprint: str

    @property
    def model(self) -> str:
        """For `open_model`."""
        return self.path if self.step is None else f"{self.path}@{self.step}"

    @classmethod
    def of(cls, model: str, run: Workdir, step: int | None = None) -> Self:
        """Of a run that is named without a checkpoint, it takes `step`, or else the latest."""
        with reaching(model):
            name, checkpoint = split_checkpoint(model)
            if not as_path(name).exists():
                copy = ModelFolder(name).fetch("config.json").parent
                return cls(str(copy), None, name, None, whole_fingerprint(name))
            path = str(as_path(name))
            relative = None if is_remote(path) or is_remote(run.path) else os.path.relpath(path, run.path)
            if not is_workdir(path):
                return cls(path, None, None, relative, whole_fingerprint(path))
            step = Workdir(path).steps_for(checkpoint or step or "latest")[-1]
            return cls(path, step, None, relative, _of_checkpoint(Workdir(path), step))


def _of_checkpoint(run: Workdir, step: int) -> str:
    """From the weights alone, one at a time. The run's settings are written anew whenever it goes on."""

    def of_weight(name: str, spec: WeightSpec) -> str:
        like = {"params": {name: jax.ShapeDtypeStruct(spec.shape, "float32", sharding=on_one_device(spec))}}
        return checksum(np.asarray(run.checkpoints.restore(step, like)["params"][name]))

    sums = {name: of_weight(name, spec) for name, spec in by_name(_stored_specs(run.read_config())).items()}
    return digest(sums, run.read_record().get("base", {}).get("fingerprint"))


def find_base(run: Workdir, moved_to: str | None = None, user: Workdir | None = None) -> Base:
    """The one that the run began from, as `user`, a branch of it, or else the run itself would record it now."""
    began, changed = Base(**run.read_record()["base"]), []
    beside = began.relative_path and not is_remote(run.path) and os.path.join(run.path, began.relative_path)
    paths = [str(as_path(place)) for place in (began.path, beside) if place and as_path(place).exists()]
    for place in [moved_to] if moved_to else dict.fromkeys(filter(None, [*paths, began.hub_name])):
        try:
            if (found := Base.of(place, user or run, began.step)).fingerprint == began.fingerprint:
                return found._replace(hub_name=began.hub_name)
            changed.append(place)
        except Outage:
            raise
        except (Error, OSError):
            continue
    name = began.hub_name or began.model
    finding = f"{changed[0]} has another fingerprint" if changed else f"{moved_to or 'it'} is missing or unreadable"
    raise Error(
        f"The LoRA run in {run.path} needs the model that it began from, {name}, but {finding}. Put that model back, "
        f"or say where it is now: gptjax train {shlex.quote(f'--workdir={run.path}')} --config.train.init_from=MODEL"
    )


def read_trained(run: Workdir, checkpoint: str | int) -> Params:
    """The factors, and any of the model's weights that trained in full, in the host's memory."""
    return jax.device_get(run.read_params(checkpoint, specs=_stored_specs(run.read_config())))


def _stored_specs(config: Config) -> Params:
    specs = build_model(config.model).specs()
    # The other patterns name an objective's weights.
    ours = [each for each in extensions.setting(config.train, "trainable") if fnmatch.filter(by_name(specs), each)]
    config = replace(config, train=replace(config.train, trainable=tuple(ours)))
    return saved(config, with_factor_specs(config, specs))


def merged(config: Config, base: Params, part: Params) -> Params:
    """It consumes the base's weights, one at a time, and leaves each where it lay."""

    def merge(old: jax.Array, new: Any) -> jax.Array:
        if isinstance(new, LowRank):
            add = jax.jit(lambda *arrays: LowRank(*arrays).merged(), out_shardings=old.sharding, donate_argnums=0)
            return jax.block_until_ready(add(*new))
        return old if new is old else jax.make_array_from_callback(old.shape, old.sharding, new.__getitem__)

    return jax.tree.map(merge, base, adapted(config, replaced(base, part)))

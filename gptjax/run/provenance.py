"""A run's record: the code, data and devices that it was trained with, and whether it diverged."""

import datetime
import functools
import hashlib
import json
import platform
import subprocess
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from gptjax.config import Config, extensions
from gptjax.data.corpus import digest
from gptjax.data.preparation.choice import tokenizer_to_store
from gptjax.run.branch import Fork
from gptjax.run.choosing import minutes_of
from gptjax.run.preflight import Ready
from gptjax.run.recall import what_was_asked
from gptjax.run.saving import kept_so_far
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.version import __version__

PACKAGE = Path(__file__).parents[1]
_NAMED = ("tokenizer", "vocab_size")


def record_start(ready: Ready, workdir: Workdir, step: int, frozen: dict[str, str], fork: Fork | None) -> None:
    trainer, corpus, asked = ready.trainer, ready.corpus, ready.asked
    resumed = workdir.holds_run()
    earlier = (workdir.read_record() if resumed else {}) | (fork.record(trainer.config, corpus) if fork else {})
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece")
    start: dict[str, Any] = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "versions": {"gptjax": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in packages},
        "code": package_code() | {"extensions": extensions.files()},
        "device_kind": trainer.devices[0].device_kind,
        "devices": len(trainer.devices),
        "processes": jax.process_count(),
        "mesh": dict(trainer.mesh.shape),
        "microbatch_size": trainer.microbatch_size,
        "attention_kernel": trainer.model.execution.attention,
    }
    in_workdir = corpus.path == str(workdir.path / "data")
    scored = min(corpus.val_tokens, trainer.config.train.final_eval_tokens)
    validation = digest([shard.digest for shard in corpus.validation.shards], scored)
    fingerprints = {"tokenizer": corpus.tokenizer.fingerprint, "validation": validation}
    record: dict[str, Any] = {
        "parameters": trainer.parameters,
        "flops_per_token": trainer.flops_per_token,
        "data": {**corpus.summary(), **fingerprints, "in_workdir": in_workdir},
        "epochs": ready.loader.epochs(trainer.config.train.steps),
        "val_sets": earlier.get("val_sets", {}) | ready.val_sets,
        "frozen_models": frozen,
        "asked": what_was_asked(ready.config, asked, trainer.config),
        "starts": [*earlier.get("starts", []), start],
    }
    data = trainer.config.data
    passed_over = {key: value for key in _NAMED if (value := getattr(asked.data, key)) != getattr(data, key)}
    if passed_over := earlier.get("passed_over", passed_over):
        record["passed_over"] = passed_over
    if minutes := minutes_of(ready.config) or earlier.get("minutes"):
        record["minutes"] = minutes
    if kept := resumed and kept_so_far(workdir):
        record["kept"] = kept
    if trainer.schedule.raises:
        record["raised"] = trainer.schedule.raises
    if (name := trainer.config.train.init_from) and not step:
        record["init_from"] = {"name": name, "fingerprint": fingerprint(name)}
    elif name and "init_from" in earlier:
        record["init_from"] = earlier["init_from"]
    if ready.base:
        record["base"] = ready.base._asdict()
    if "branch" in earlier:
        record["branch"] = earlier["branch"]
    tokenizer = None if resumed else corpus.tokenizer if name or fork else tokenizer_to_store(data, corpus)
    workdir.write(trainer.config, tokenizer, record)


def record_base(ready: Ready, workdir: Workdir) -> None:
    """A LoRA run with no steps left still has to learn where its base model has moved."""
    if ready.base and (record := workdir.read_record())["base"] != ready.base._asdict():
        config = workdir.read_config()
        train = replace(config.train, init_from=ready.config.train.init_from)
        workdir.write(replace(config, train=train), None, record | {"base": ready.base._asdict()})
        console.note(f"The run's base model is now taken from {ready.base.model}.")


def record_divergence(config: Config, workdir: Workdir, finding: str) -> None:
    """Else a report would take it for a run in progress."""
    workdir.write(config, None, workdir.read_record() | {"diverged": finding})


@functools.cache  # Files that are edited later do not change what this process runs.
def package_code(package: Path = PACKAGE) -> dict[str, Any]:
    """The commit, where one is known, and a hash of the source, which also tells wheels and edited checkouts apart."""
    source = hashlib.sha256()
    for path in sorted(package.rglob("[!.]*.py")):
        name = path.relative_to(package).as_posix()
        if not name.startswith("configs/"):  # Only a wheel has them here, and a run records its settings anyway.
            source.update(b"\0".join([name.encode(), path.read_bytes().replace(b"\r\n", b"\n"), b""]))
    # A wheel's environment may lie inside the user's own repository, whose commit says nothing about it.
    if _git(package, "ls-files", "__init__.py"):
        commit, modified = _git(package, "rev-parse", "HEAD"), bool(_git(package, "status", "--porcelain", "."))
    else:
        commit, modified = _installed_commit(package), False
    return {"commit": commit, "modified": modified, "source": source.hexdigest()}


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode().strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _installed_commit(package: Path) -> str | None:
    """What `pip install git+...` noted."""
    for distribution in metadata.distributions(name="gptjax", path=[str(package.parent)]):
        return json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None

"""Finds the run that `train.branch_from` names, and holds a branch's settings to what its stored state can take."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gptjax.config import Config, extensions, flatten
from gptjax.data import Tokenizer
from gptjax.data.preparation.choice import existing_tokenizer, prepared_source, require_tokenizer
from gptjax.data.preparation.unused import TOKENIZER_KEYS
from gptjax.model import build_model
from gptjax.run import resume
from gptjax.run.settings import ADAPTABLE, ADAPTABLE_PARTS, inherit, settle
from gptjax.run.source import runs_in, with_source_model
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run import aside
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import console
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, split_checkpoint

if TYPE_CHECKING:
    from gptjax.storage.stored import StoredModel

SCHEDULE = (
    *("train.steps", "optimizer.schedule", "optimizer.warmup_steps"),
    *("optimizer.decay_fraction", "optimizer.final_fraction"),
)
_ORDER = ("seed", "train.batch_size", "train.sequence_length")
_STATE = ("optimizer.name", "train.trainable", "train.init_from", "train.lora_rank", "train.lora_alpha")


def trunk_name(config: Config) -> str | None:
    return extensions.setting(config.train, "branch_from") or None


def find_trunk(config: Config) -> tuple[Workdir, str]:
    """The run, and the name of its checkpoint. Of a sweep's runs, it is the one that has the config's settings."""
    name = str(trunk_name(config))
    with reaching(name):
        path, checkpoint = split_checkpoint(name)
        if is_workdir(path):
            return Workdir(path), checkpoint or "latest"
        runs = [run for run in runs_in(path) if _grown_from(run).rpartition("/")[0] != str(as_path(path))]
        require(
            runs,
            f"train.branch_from={name} names no run. Give a work directory and a step, as in runs/trunk@1000. "
            "An export or a Hub model has no optimizer state: start from it with train.init_from.",
        )
        possible = _fitting(config, runs)
    fitting = [run for run, alike in possible if alike or len(possible) == 1]
    require(
        len(fitting) == 1,
        f"train.branch_from={name} names a sweep, in which {len(fitting) or 'none'} of {len(runs)} runs have this "
        "run's settings apart from its schedule. Name one run's folder.",
    )
    return fitting[0], checkpoint or "latest"


def trunk_now(branch: dict[str, Any]) -> str:
    """Of a branch's record: where its trunk lay, or where a restart has since set that aside."""
    with contextlib.suppress(Error, OSError):
        for place in aside.places(as_path(branch["from"])):
            if (found := fingerprint(f"{place}@{branch['step']}")) and found == branch.get("fingerprint"):
                return str(place)
    return str(branch["from"])


def following(config: Config, trunk: Workdir) -> tuple[Config, "StoredModel | None"]:
    """The config under the trunk's rules and with its tokenizer, or a refusal. A branch can stand for its trunk.

    A trunk that began with `train.init_from` is returned as that model too, which gives the branch its shape.
    """
    theirs, source = trunk.read_config(), None
    config = resume.as_stored(config, theirs, trunk)
    first, named = theirs.train.init_from, config.train.init_from
    began = trunk.read_record().get("init_from", {}).get("fingerprint")
    if first and (not named or named == first or (began and fingerprint(named) == began)):
        from gptjax.storage.models import open_for_run

        config = replace(config, train=replace(config.train, init_from=first))
        source = open_for_run(trunk.path, config.data)
    config = _with_tokenizer(config, theirs, trunk)

    changed = changes(config, source, theirs)
    model = [key for key in changed if key.startswith("model.")]
    adaptable = (*ADAPTABLE, *ADAPTABLE_PARTS, "qk_norm", *extensions.own_keys("model"))
    shape = [key for key in model if key.removeprefix("model.") not in adaptable]
    if model and not shape:
        ours = _settled(config, source, theirs).model
        shape = model * (build_model(ours).specs() != build_model(theirs.model).specs())
    for keys, why in (
        (shape, "it has the trunk's weights"),
        ([f"data.{key}" for key in TOKENIZER_KEYS], "it has the trunk's tokenizer"),
        (_STATE, "it has the trunk's optimizer state"),
        (_ORDER, "it goes on with the trunk's order of batches"),
    ):
        if refused := {key: changed[key] for key in keys if key in changed}:
            name, weights = trunk_name(config), keys in (_STATE, _ORDER)
            raise Error(
                f"A branch of {name} cannot change {spelled(refused)}: {why}. Keep the trunk's setting"
                + (
                    f", or take only the weights: give a --config, with train.init_from={name}."
                    if weights
                    else ", or train from the start."
                )
            )
    return config, source


def changes(config: Config, source: "StoredModel | None", theirs: Config) -> dict[str, tuple[Any, Any]]:
    """The trunk's value and the branch's, of each setting that bears on what is learned."""
    old, new = flatten(theirs), flatten(_settled(config, source, theirs))
    keys = [key for key in new if resume.shapes_learning(key) or key.startswith("data.")]
    idle = ("train.branch_from", "data.workers", "data.cache_gb", "data.val_sets")
    return {key: (old.get(key), new[key]) for key in keys if old.get(key) != new[key] and key not in idle}


def spelled(changed: dict[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{key} from {old!r} to {new!r}" for key, (old, new) in changed.items())


def origin_of(config: Config, sweep: PathLike | None = None) -> Workdir:
    """The trunk; once that is gone, a run of the sweep that has branched from it."""
    try:
        return find_trunk(config)[0]
    except Outage:
        raise
    except Error:
        runs = [run for run in runs_in(sweep) if _grown_from(run)] if sweep else []
        fitting = _fitting(config, [run for run in runs if trunk_name(run.read_config()) == trunk_name(config)])
        if not fitting:
            raise
        return max(fitting, key=lambda pair: pair[1])[0]


def with_origin(config: Config, sweep: PathLike | None = None) -> tuple[Config, Tokenizer | None]:
    """The config with what its trunk or `train.init_from` decides, and the tokenizer that either brings."""
    if not trunk_name(config):
        return with_source_model(config)
    config, source = following(config, trunk := origin_of(config, sweep))
    return inherit(config, trunk.read_config(), source), trunk.read_tokenizer()


def _grown_from(run: Workdir) -> str:
    return run.read_record().get("branch", {}).get("from", "")


def _fitting(config: Config, runs: list[Workdir]) -> list[tuple[Workdir, bool]]:
    """Those that the config can branch from, each with whether they differ only in their schedules."""
    found = []
    for run in runs:
        try:
            with console.muted():
                found.append((run, changes(*following(config, run), run.read_config()).keys() <= set(SCHEDULE)))
        except Outage:
            raise
        except Error:
            continue
    return found


def _settled(config: Config, source: "StoredModel | None", theirs: Config) -> Config:
    with console.muted():
        return settle(inherit(config, theirs, source), theirs.model.vocabulary)


def _with_tokenizer(config: Config, theirs: Config, trunk: Workdir) -> Config:
    """With the trunk's name for its tokenizer, if the config asks for the same one in other words, or for none."""
    data = config.data
    if data.tokenizer == theirs.data.tokenizer:
        return config
    tokenizer = trunk.read_tokenizer()
    with contextlib.suppress(Error):  # It is then refused as a change.
        if theirs.train.init_from or prepared_source(data):  # Preparing holds the latter to the trunk's tokenizer.
            require_tokenizer(config, tokenizer)
        elif not (asked := existing_tokenizer(data)) or asked.fingerprint != tokenizer.fingerprint:
            return config
        data = replace(data, tokenizer=theirs.data.tokenizer, vocab_size=theirs.data.vocab_size)
    return replace(config, data=data)

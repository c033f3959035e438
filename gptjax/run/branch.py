"""A branch's first start, which takes the trunk's state. From its first checkpoint on, it resumes as any run does."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gptjax.config import Config, extensions
from gptjax.config.schema import fitted_warmup
from gptjax.data import Corpus
from gptjax.run.metrics import unpacked
from gptjax.run.resume import as_stored
from gptjax.run.schedule import Schedule, first_difference
from gptjax.run.source import open_source
from gptjax.run.trainer import Trainer
from gptjax.run.trunk import SCHEDULE, changes, find_trunk, following, spelled, trunk_name, trunk_now
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import console, hosts
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path
from gptjax.training.spikes import judge, nothing_recent
from gptjax.training.step import State

if TYPE_CHECKING:
    from gptjax.storage.stored import StoredModel

AUTO = "auto"  # As a checkpoint: the last up to which the trunk has had the branch's own learning rates.


@dataclass(frozen=True)
class Fork:
    """Where a branch leaves its trunk."""

    trunk: Workdir
    step: int
    changed: dict[str, tuple[Any, Any]]
    schedule: Schedule
    differs_at: int | None  # The first step, up to this one, whose rate the branch's own schedule would not have given.

    def require_arrays(self, trainer: Trainer) -> None:
        """An extension's keys can change its state in ways that only the arrays show."""
        self.trunk.steps_for(self.step)  # It may have been pruned while the data was prepared.
        try:
            self.trunk.checkpoints.describe(self.step, self._like(trainer))
        except Error as error:
            if type(error) is not Error or not self.changed:
                raise
            raise Error(f"The trunk's state does not suit this branch, with {spelled(self.changed)}. {error}") from None

    def warn_if_replaced(self, before: dict[str, Any] | None) -> None:
        """`before` is the record of the branch that this one restarts."""
        if not before or before["from"] != str(self.trunk.path) or (now := trunk_now(before)) == before["from"]:
            return
        if fingerprint(f"{self.trunk.path}@{before['step']}") != before["fingerprint"]:
            console.warn(
                f"{self.trunk.path} has been restarted since the old run branched from it. The new run branches from "
                f"what is there now. For the old trunk, give --config.train.branch_from={now}@{before['step']}."
            )

    def notes(self) -> dict[str, Any]:
        """The checkpoint's, without the trunk's log. Only the branch's own steps are ranked."""
        return self.trunk.checkpoints.notes(self.step) | {"score": None, "unlogged": None, "log": None}

    def state(self, trainer: Trainer, corpus: Corpus) -> State:
        """What `train.skip_spikes` compares with goes along, unless the branch's losses are of another kind."""
        state = self.trunk.checkpoints.restore_newest(self._like(trainer), [self.step])[1]
        alike = corpus.fingerprint == self.trunk.read_record()["data"]["fingerprint"]
        alike &= "train.objective" not in self.changed
        if not trainer.shardings.recent or (state.recent and alike):
            return state
        figures_N2 = self._logged_figures() if alike else np.zeros((0, 2), np.float32)

        def recall() -> Any:
            train = trainer.config.train
            first: Any = nothing_recent(train)
            return jax.lax.scan(lambda recent, new_2: judge(train, recent, *new_2)[::-1], first, figures_N2)[0]

        return state._replace(recent=jax.jit(recall, out_shardings=trainer.shardings.recent)())

    def _logged_figures(self) -> np.ndarray:
        """The losses and gradient norms in the trunk's log, so that a branch can skip a spike at its first step."""
        copy, found = self.trunk.checkpoints.notes(self.step).get("log"), []
        for text in unpacked(copy).splitlines()[-1000:] if copy else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # No target was scored, or the line is damaged.
                found.append([float(json.loads(text)[name]) for name in ("loss", "grad_norm")])
        return np.array(found, np.float32).reshape(-1, 2)

    def _like(self, trainer: Trainer) -> State:
        """Only a trunk with `train.skip_spikes` has stored its recent losses."""
        like = trainer.abstract_state.stored(trainer.config)
        return like if extensions.setting(self.trunk.read_config().train, "skip_spikes") else like._replace(recent=None)

    def record(self, config: Config, corpus: Corpus) -> dict[str, Any]:
        """For run.json."""
        theirs = self.trunk.read_record()
        same_data = corpus.fingerprint == theirs["data"]["fingerprint"]
        branch = {
            "from": str(self.trunk.path),
            "step": self.step,
            "name": trunk_name(config),
            "fingerprint": fingerprint(f"{self.trunk.path}@{self.step}"),
            "changed": self.changed,
            "schedule_differs_at": self.differs_at,
            "first_data": same_data and theirs.get("branch", {}).get("first_data", True),
        }
        unknown = {"name": config.train.init_from, "fingerprint": None}
        return {"branch": branch} | ({"init_from": theirs.get("init_from", unknown)} if config.train.init_from else {})

    def copy_to(self, workdir: Workdir, stored: State) -> None:
        """As the branch's first checkpoint, so that it needs its trunk no more."""
        workdir.checkpoints.save(self.step, stored, self.notes(), keep=1, keep_best=False)
        workdir.checkpoints.wait()

    def announce(self, config: Config, corpus: Corpus) -> None:
        """`config` is resolved."""
        changed = f"It changes {spelled(self.changed)}" if self.changed else "It changes nothing that is learned"
        console.note(f"Branching from step {self.step:,} of {self.trunk.path}. {changed}.")
        if self.differs_at:
            console.warn(
                f"this schedule differs from the trunk's at step {self.differs_at:,}, before the branch begins. It "
                f"holds from step {self.step + 1:,} on, so the branch is unlike a run that had it from the start."
            )
        needed, cut = config.train.steps * config.tokens_per_step + config.sequence_length + 1, config.data.max_tokens
        if corpus.fingerprint != self.trunk.read_record()["data"]["fingerprint"]:
            console.note(
                "Its data is not the trunk's, though its tokenizer is. It gets the batches that any run on this data "
                "gets at these steps, which may hold text that the trunk has seen."
            )
        elif config.data.fit_to_run and cut and cut != needed and corpus.reaches(min(cut, needed + 1)):
            console.note(
                f"It keeps the trunk's data, which data.fit_to_run cut to {cut:,} tokens. A run from the start gets "
                f"the same batches only with data.max_tokens={cut}."
            )


def open_origin(
    config: Config, workdir: Workdir, stored: Config | None
) -> tuple[Config, "StoredModel | None", Fork | None]:
    """The config under the rules of what it goes on from, the model that gives its shape, and a new branch's fork."""
    if not (name := trunk_name(config)):
        return *open_source(as_stored(config, stored, workdir) if stored else config, workdir, stored), None
    before = hosts.on_first(lambda: workdir.read_record().get("branch") if is_workdir(workdir.path) else None)
    if stored:
        hosts.on_first(lambda: _require_same_trunk(name, before, workdir))
        if hosts.on_first(workdir.checkpoints.steps):
            return *following(config, workdir), None
    trunk, checkpoint = find_trunk(config)
    with reaching(trunk.path):
        config, source = following(config, trunk)
        theirs = trunk.read_config()
        changed = changes(config, source, theirs)
        ours, past = _schedules(config, theirs, trunk, changed)

        def choose() -> tuple[int, int | None]:
            kept = trunk.steps_for("latest")
            if checkpoint != AUTO:  # After a kill, the best or the latest may be another.
                pinned = before and before["name"] == name and before["step"] in kept and before["step"]
                step = _chosen_step(config, trunk, str(pinned or checkpoint))
                return step, first_difference(ours, past, trunk, step)
            differs_at = first_difference(ours, past, trunk, kept[-1])
            usable = [step for step in kept if step < min(differs_at or 2**31, _last_step(config))]
            parts = f"its schedule leaves the trunk's at step {differs_at:,}" if differs_at else "it ends too early"
            require(usable, f"{name} has no checkpoint for this run: {parts}. Name one of: {_listed(kept)}.")
            return usable[-1], None

        step, differs_at = hosts.on_first(choose)
    return config, source, Fork(trunk, step, changed, ours, differs_at)


def require_step(config: Config) -> None:
    """Refuses a step that the trunk lacks, without the device that comparing schedules takes."""
    trunk, checkpoint = find_trunk(config)
    if checkpoint != AUTO:
        _chosen_step(config, trunk, checkpoint)


def _chosen_step(config: Config, trunk: Workdir, checkpoint: str) -> int:
    step, last = trunk.steps_for(checkpoint)[-1], _last_step(config)
    key = "train.steps" if step >= config.train.steps else "train.stop_after"
    require(
        step < last,
        f"{key}={config.train.steps if step >= config.train.steps else last} is not past step {step} of "
        f"{trunk.path}, where the branch would begin. It counts from the trunk's start: raise it, or branch "
        f"earlier. The trunk keeps: {_listed(trunk.checkpoints.steps())}.",
    )
    return step


def _last_step(config: Config) -> int:
    return min(config.train.stop_after or config.train.steps, config.train.steps)


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps))


def _schedules(config: Config, theirs: Config, trunk: Workdir, changed: dict[str, Any]) -> tuple[Schedule, Schedule]:
    """The branch's and the trunk's. A branch that leaves the schedule alone has the trunk's raises too."""
    optimizer, steps = theirs.optimizer, theirs.train.steps
    if fitted_warmup(config.optimizer, steps).warmup_steps == optimizer.warmup_steps:  # Only the fitted one is stored.
        optimizer = replace(optimizer, warmup_steps=config.optimizer.warmup_steps)
    raises = [each for each in trunk.read_record().get("raised", []) if each["to"] <= steps]
    ours = Schedule(config.optimizer, config.train.steps, () if changed.keys() & set(SCHEDULE) else raises)
    return ours, Schedule(optimizer, steps, raises)


def _require_same_trunk(name: str, before: dict[str, Any] | None, workdir: Workdir) -> None:
    """A trunk goes by its fingerprint, so it may have moved. Where that cannot be read, the step must do."""
    fix = "A branch is a new run: give it a new --workdir."
    if not before:
        raise Error(f"{workdir.path} holds a run that is no branch, and train.branch_from={name} is set. {fix}")
    step, first = before["step"], before["name"]
    path, _, checkpoint = name.rpartition("@") if "@" in name and not is_workdir(name) else (name, "", "")
    now = fingerprint(f"{path}@{step}", download=False)
    if name == first or f"{as_path(path)}@{checkpoint}" == f"{before['from']}@{step}":
        if now not in (None, before["fingerprint"]):
            console.warn(f"{path} has been replaced since this run branched from it. The branch goes on as it began.")
        return
    same_step = checkpoint == str(step) or (not checkpoint.isdigit() and first.endswith(f"@{checkpoint}"))
    require(
        (same_step and now in (None, before["fingerprint"])) or fingerprint(name, False) == before["fingerprint"],
        f"{workdir.path} holds another run: it branched from {before['from']}@{step}, and train.branch_from={name} "
        f"is another checkpoint. {fix}",
    )
    if not now:
        console.note(f"train.branch_from={name} cannot be compared with the trunk that this run branched from.")

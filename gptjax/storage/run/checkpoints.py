"""Sharded, asynchronous Orbax checkpoints: which are whole, which are kept, and what to do with a damaged one."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from etils import epath

from gptjax.storage.run import arrays
from gptjax.storage.run.failures import Damaged, Pruned, explained, on_every_host, reading, reading_checkpoint
from gptjax.system import checksums, console, files, hosts, orbax_internals
from gptjax.system.errors import Error, require
from gptjax.system.files import names_in
from gptjax.system.orbax_internals import COMMITTED, NOTES, TEMPORARY

Tree = TypeVar("Tree")

_DAMAGED = "damaged.txt"
_STEP = "0|[1-9][0-9]*"
_SAVE_SECONDS = 3600


class Checkpoints:
    """A folder with one checkpoint a step. Each holds a tree of arrays and a small dict of notes."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._pending: Future[None] | None = None
        self._notes: dict[int, dict[str, Any]] = {}

    def steps(self) -> list[int]:
        """The steps whose checkpoints were written to the end, oldest first."""
        return [step for step, names in self._contents().items() if COMMITTED in names and _DAMAGED not in names]

    def notes(self, step: int) -> dict[str, Any]:
        if step not in self._notes:
            self._notes[step] = reading_checkpoint(self._path(step), lambda: self._read_notes(step))
        return self._notes[step]

    def best(self, mark: bool = False) -> int | None:
        """The step with the lowest `score` in its notes. With `mark`, one whose notes are damaged is marked."""
        scores = {}
        for step in self.steps():
            try:
                scores[step] = self.notes(step).get("score")
            except Pruned:
                return self.best(mark)  # A better one may have come.
            except Damaged as error:
                console.warn(f"checkpoint {step} is damaged ({error}), so it does not count as the best.")
                if mark:
                    self._mark(step, error)
        return min(((score, step) for step, score in scores.items() if score is not None), default=(0, None))[1]

    def save(
        self, step: int, tree: Any, notes: dict[str, Any], keep: int, keep_best: bool, spared: Container[int] = ()
    ) -> None:
        """Returns once the arrays are copied. Older checkpoints, unless `spared`, go once this one is whole."""
        import orbax.checkpoint as ocp

        self.wait()
        hosts.on_first(lambda: self._make_way(step))
        notes = {**notes, "step": step}
        like = {name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in _by_name(tree).items()}
        meetings = orbax_internals.Meetings(_SAVE_SECONDS)

        def finish(scope: contextlib.ExitStack) -> None:
            with scope:
                checkpointer.wait_until_finished()
            self._notes[step] = notes
            if hosts.is_first():
                self._prune(step, like, keep, keep_best, spared)

        with contextlib.ExitStack() as scope:  # `finish` takes it over, since Orbax works on in the background.
            scope.enter_context(orbax_internals.quietly())
            scope.enter_context(self._undone_on_failure(step, meetings))
            scope.enter_context(orbax_internals.with_checksums())
            if not files.is_remote(self.folder):
                scope.enter_context(orbax_internals.failing_last())
            path = scope.enter_context(orbax_internals.reachable(self.folder)) / str(step)
            checkpointer = ocp.AsyncCheckpointer(
                # Weights hardly compress, and the attempt would take cores from training.
                ocp.PyTreeCheckpointHandler(use_compression=False, use_zarr3=True),
                async_options=ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS, barrier_sync_fn=meetings.meet),
                checkpoint_metadata_store=ocp.metadata.metadata_store(enable_write=True, blocking_write=True),
            )
            checkpointer.save(path, args=ocp.args.PyTreeSave(_as_dicts(tree)), custom_metadata=checksums.sealed(notes))
            pool = ThreadPoolExecutor(1)
            self._pending = pool.submit(finish, scope.pop_all())
            pool.shutdown(wait=False)

    def amend(self, step: int, notes: dict[str, Any]) -> None:
        """Replaces the notes of a whole checkpoint, in one write. Every host calls it."""
        path, notes = self._path(step) / NOTES, {**notes, "step": step}

        def rewrite() -> None:
            try:
                content = json.loads(path.read_bytes()) | {"custom_metadata": checksums.sealed(notes)}
                files.write_atomic(path, json.dumps(content).encode())
            except Exception as error:
                raise self._unsaved(error) from error

        hosts.on_first(rewrite)
        self._notes[step] = notes

    @property
    def saving(self) -> bool:
        """From a call to `save` until `wait` has seen it end."""
        return self._pending is not None

    def wait(self, block: bool = True) -> None:
        """Waits for a save in progress, and raises if it failed. Without `block`, only the latter."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def verify(self, step: int, like: Any) -> None:
        """Reads a checkpoint back, without the devices. Every host calls it. A damaged one is marked."""
        self.wait()

        def work() -> None:
            self._read_notes(step)
            arrays.check(path, _by_name(like))

        path = self._path(step)
        try:
            on_every_host(path, lambda: reading_checkpoint(path, work))
        except Damaged as error:
            self._mark(step, error)
            fix = "Check the disk, and run the same command to resume from the one before."
            raise Error(f"The checkpoint {path} does not read back ({error}). {fix}") from None

    def describe(self, step: int, like: Any) -> None:
        """Raises unless the checkpoint has the arrays that `like` describes. It reads none of them."""
        reading_checkpoint(self._path(step), lambda: arrays.describe(self._path(step), _by_name(like)))

    def restore(self, step: int, like: Tree) -> Tree:
        """The arrays that `like` describes by shape, type and sharding. It may name only a part of them."""
        path = self._path(step)
        found = reading_checkpoint(path, lambda: arrays.read(path, _by_name(like)))
        return jax.tree.unflatten(jax.tree.structure(like), found)

    def restore_newest(self, like: Tree, steps: list[int], set_aside: bool = False) -> tuple[int, Tree]:
        """The newest of `steps` that is sound on every host. `set_aside` marks the newer ones as damaged."""

        def restore(step: int) -> Tree:
            self.notes(step)
            return self.restore(step, like)

        failures: dict[int, str] = {}
        for step in reversed(steps):
            try:
                tree = on_every_host(self._path(step), functools.partial(restore, step))
            except Damaged as error:
                failures[step] = str(error)
                continue
            for damaged, reason in failures.items():
                console.warn(f"checkpoint {damaged} is damaged ({reason}). Using the one of step {step}.")
                if set_aside:
                    self._mark(damaged, reason)
            return step, tree
        causes = "; ".join(f"step {step}: {cause}" for step, cause in failures.items())
        raise Error(f"No checkpoint in {self.folder} opens ({causes}). Restore the folder from a copy.")

    def clear_unfinished(self) -> None:
        """Removes what a killed save left behind on a disk. Only the run's trainer may call this."""
        for name in reading(self.folder, lambda: names_in(self.folder)):
            if re.fullmatch(rf"({_STEP}){re.escape(TEMPORARY)}(-\d+)?", name):
                (self.folder / name).rmtree()

    def _path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def _contents(self) -> dict[int, set[str]]:
        """The names in each step's folder. It looks again if the trainer was at work meanwhile."""

        def look() -> dict[int, set[str]]:
            found: dict[int, set[str]] = {}
            while True:
                steps = sorted(int(name) for name in names_in(self.folder) if re.fullmatch(_STEP, name))
                if steps == list(found):
                    return found
                found = {step: names_in(self._path(step)) for step in steps}

        return reading(self.folder, look)

    def _read_notes(self, step: int) -> dict[str, Any]:
        text = (self._path(step) / NOTES).read_bytes()
        with contextlib.suppress(ValueError, LookupError, TypeError):
            notes = json.loads(text)["custom_metadata"]
            if "step" in notes and not checksums.is_broken(notes):
                fix = f"Rename it to {notes['step']}, or move it out of {self.folder}."
                require(notes["step"] == step, f"{self._path(step)} holds step {notes['step']}. {fix}")
                return {key: value for key, value in notes.items() if key != "checksum"}
        raise Damaged(f"the notes in {self._path(step) / NOTES} are not as they were written")

    def _mark(self, step: int, reason: object) -> None:
        if hosts.is_first():
            with contextlib.suppress(Exception):  # Without the mark, the next to read it finds the damage again.
                files.write_atomic(self._path(step) / _DAMAGED, f"{reason}\n".encode(errors="replace"))

    def _make_way(self, step: int) -> None:
        path = self._path(step)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._discard(step)
            if path.name in names_in(self.folder):
                files.set_aside(path, "is in the way of a new checkpoint")
        except Exception as error:
            raise self._unsaved(error) from error

    def _discard(self, step: int) -> None:
        """Removes what a save of this step has left unfinished."""
        self.clear_unfinished()
        if not {COMMITTED, _DAMAGED} & names_in(self._path(step)):
            orbax_internals.remove(self._path(step))

    @contextlib.contextmanager
    def _undone_on_failure(self, step: int, meetings: orbax_internals.Meetings) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = self._unsaved(error)
            with contextlib.suppress(Exception):  # What stays goes with the next save.
                meetings.meet(failure)
                if hosts.is_first():
                    self._discard(step)
            raise failure from error

    def _unsaved(self, error: Exception) -> Error:
        fix = "The older ones are intact. Make room or restore access there, and run the same command to resume."
        return explained(error, self.folder, f"Cannot save a checkpoint in {self.folder}", fix)

    def _prune(self, newest: int, like: dict[str, Any], keep: int, keep_best: bool, spared: Container[int]) -> None:
        """In any doubt it removes nothing, and leaves that to the next save."""
        try:
            self._read_notes(newest)
            arrays.describe(self._path(newest), like)
            if not files.is_remote(self.folder):  # Orbax leaves the notes to the system, which a power cut may stop.
                with open(self._path(newest) / NOTES, "rb") as notes:
                    os.fsync(notes.fileno())
            kept = {self.best(mark=True) if keep_best else None, *self.steps()[-keep:]}
            for step, names in self._contents().items():
                if step < newest and step not in kept and step not in spared and _DAMAGED not in names:
                    orbax_internals.remove(self._path(step))
                    self._notes.pop(step, None)
        except Exception as error:
            console.warn(f"the older checkpoints in {self.folder} stay for now: {orbax_internals.first_line(error)}")


def _names(path: Any) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _by_name(tree: Any) -> dict[str, Any]:
    return {".".join(_names(path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _as_dicts(tree: Any) -> dict[str, Any]:
    """Plain nested dicts, so that the stored form does not depend on Optax's classes."""
    nested: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        *parents, name = _names(path)
        functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, nested)[name] = leaf
    return nested

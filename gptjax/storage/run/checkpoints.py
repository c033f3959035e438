"""Sharded, asynchronous Orbax checkpoints: which are whole, which are kept, and what to do with a damaged one."""

import contextlib
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from gptjax.system import console, hosts, orbax_internals
from gptjax.system.errors import Error, require
from gptjax.system.orbax_internals import first_line, quietly

Tree = TypeVar("Tree")

_DAMAGED = "damaged.txt"
_SAVE_SECONDS = 3600


class Checkpoints:
    """A folder with one checkpoint a step. Each holds a tree of arrays and a small dict of notes."""

    @quietly()
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        # Weights hardly compress, and the attempt would take cores from training.
        self._handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        self._pending: Future[None] | None = None
        self._notes: dict[int, dict[str, Any]] = {}

    @functools.cached_property
    def _checkpointer(self) -> ocp.AsyncCheckpointer:
        return ocp.AsyncCheckpointer(self._handler, async_options=ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS))

    def steps(self) -> list[int]:
        """The steps whose checkpoints were written to the end, oldest first."""
        return sorted(
            int(path.name)
            for path in self._entries()
            if path.name.isdecimal() and orbax_internals.is_whole(path) and not (path / _DAMAGED).exists()
        )

    @quietly()
    def notes(self, step: int) -> dict[str, Any]:
        if step not in self._notes:
            self._notes[step] = dict(self._checkpointer.metadata(self.folder / str(step)).custom_metadata or {})
            require("step" in self._notes[step], "its notes are missing")
        return self._notes[step]

    def best(self) -> int | None:
        """The step with the lowest `score` in its notes."""
        scores = {}
        for step in self.steps():
            try:
                scores[step] = self.notes(step).get("score")
            except Exception as error:
                self._require_damage(step, error)
        return min(((score, step) for step, score in scores.items() if score is not None), default=(0, None))[1]

    def save(self, step: int, tree: Any, notes: dict[str, Any], keep: int, keep_best: bool) -> None:
        """Returns once the arrays are copied. Older checkpoints go only after this one is whole."""
        self.wait()
        notes = self._notes[step] = {**notes, "step": step}

        def finish(quiet: contextlib.ExitStack) -> None:
            with quiet:
                self._checkpointer.wait_until_finished()
            if hosts.is_first():
                kept = {*self.steps()[-keep:], self.best() if keep_best else None}
                for old in self._entries():
                    if old.name.isdecimal() and int(old.name) < step and int(old.name) not in kept:
                        orbax_internals.remove(old)

        path, args = self.folder / str(step), ocp.args.PyTreeSave(_as_dicts(tree))
        with contextlib.ExitStack() as quiet:  # `finish` takes it over, since Orbax works on in the background.
            quiet.enter_context(quietly())
            self._reporting(lambda: self._checkpointer.save(path, args=args, force=True, custom_metadata=notes))
            pool = ThreadPoolExecutor(1)
            self._pending = pool.submit(self._reporting, functools.partial(finish, quiet.pop_all()))
            pool.shutdown(wait=False)

    @property
    def saving(self) -> bool:
        """From a call to `save` until `wait` has seen it end."""
        return self._pending is not None

    def wait(self, block: bool = True) -> None:
        """Waits for a save in progress, and raises if it failed. Without `block`, only the latter."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    @quietly()
    def restore(self, step: int, like: Tree) -> Tree:
        """The arrays that `like` describes by shape, type and sharding. It may name only a part of them."""
        target = _as_dicts(like)
        wanted = ocp.checkpoint_utils.construct_restore_args(target)
        # The handler, unlike a checkpointer, ends in no barrier at which one host's failure strands the rest.
        args = ocp.args.PyTreeRestore(target, restore_args=wanted, partial_restore=True)
        found = self._handler.restore(self.folder / str(step), args=args)

        def pick(path: Any, _: Any) -> jax.Array:
            array = functools.reduce(operator.getitem, _names(path), found)
            require(isinstance(array, jax.Array), f"it lacks {'.'.join(_names(path))}")
            return array

        return jax.tree.map_with_path(pick, like)

    def restore_newest(self, like: Tree, steps: list[int], set_aside: bool = False) -> tuple[int, Tree]:
        """The newest of `steps` that opens on every host. `set_aside` marks the newer ones as damaged."""
        failures: dict[int, str] = {}
        for step in reversed(steps):
            tree, cause = None, "another host could not read it"
            try:
                self.notes(step)
                tree = self.restore(step, like)
            except Exception as error:
                self._require_damage(step, error)
                cause = first_line(error)
            if hosts.highest(tree is None) == [0] and tree is not None:
                for damaged, reason in failures.items():
                    console.warn(f"checkpoint {damaged} is damaged ({reason}). Using the one of step {step}.")
                    if set_aside and hosts.is_first():
                        (self.folder / str(damaged) / _DAMAGED).write_text(reason)
                return step, tree
            failures[step] = cause
        causes = "; ".join(f"step {step}: {cause}" for step, cause in failures.items())
        raise Error(f"No checkpoint in {self.folder} opens ({causes}). Restore the folder from a copy.")

    def clear_unfinished(self) -> None:
        """Removes what a killed save left behind. Only the run's trainer may call this."""
        for path in self._entries():
            if orbax_internals.is_temporary(path):
                path.rmtree()

    def _entries(self) -> list[epath.Path]:
        return list(self.folder.iterdir()) if self.folder.exists() else []

    def _require_damage(self, step: int, error: BaseException) -> None:
        if orbax_internals.is_passing(error):  # Falling back would throw good work away.
            raise Error(f"Cannot read checkpoint {step} in {self.folder}: {first_line(error)}. Try again.") from error

    def _reporting(self, work: Callable[[], Any]) -> None:
        try:
            work()
        except Exception as error:
            raise Error(
                f"Cannot save a checkpoint in {self.folder}: {first_line(error)}. The older ones are intact. "
                "Make room or restore access there, and run the same command to resume."
            ) from error


def _names(path: Any) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _as_dicts(tree: Any) -> dict[str, Any]:
    """Plain nested dicts, so that the stored form does not depend on Optax's classes."""
    nested: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        *parents, name = _names(path)
        functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, nested)[name] = leaf
    return nested

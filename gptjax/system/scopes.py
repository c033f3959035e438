"""Changes to the process that last only as long as a `with` block."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Scope = Callable[[], "contextlib._GeneratorContextManager[None]"]


def shared(change: Callable[[], Iterator[None]]) -> Scope:
    """Like `contextlib.contextmanager`, for blocks that overlap: the first in makes the change, and the last undoes it.

    Otherwise one thread would undo it under another, and the other would then bring it back for good.
    """
    lock, undo, inside = threading.RLock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(change)
    def scope() -> Iterator[None]:
        nonlocal inside
        with lock:
            if not inside:
                undo.enter_context(contextlib.contextmanager(change)())
            inside += 1
        try:
            yield
        finally:
            with lock:
                inside -= 1
                if not inside:
                    undo.close()

    return scope


@contextlib.contextmanager
def entries(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Sets entries of a table, such as `os.environ` or a module's `vars`."""
    before = {name: table[name] for name in values if name in table}
    table.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del table[name]
        table.update(before)


@contextlib.contextmanager
def muted_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(before)

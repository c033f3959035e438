"""Tells damage to a checkpoint from a failure that may pass, and both from one that the user must put right."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

import jax
from etils import epath

from gptjax.system import bucket, hosts, orbax_internals
from gptjax.system.errors import Error, Outage
from gptjax.system.files import names_in

Result = TypeVar("Result")

PAUSE_SECONDS = 1
_NETWORK_DISK = (errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)


class Damaged(Error):
    """What was read is not what was written."""


class Pruned(Error):
    """The trainer removed the checkpoint while it was read."""


def explained(error: Exception, place: epath.Path, failed: str, fix: str) -> Error:
    """An `Outage` if the failure may pass, and otherwise an `Error` that advises `fix`."""
    if isinstance(error, Error):
        return error
    root = orbax_internals.root(error)
    passing = orbax_internals.may_pass(root) or isinstance(root, TimeoutError | ConnectionError)
    passing |= isinstance(root, OSError) and root.errno in _NETWORK_DISK
    try:
        with bucket.reaching(place):
            raise root
    except BaseException as verdict:
        passing |= isinstance(verdict, Outage)
    cause = f"{failed}: {orbax_internals.first_line(root).rstrip('.')}."
    return Outage(f"{cause} That may pass. Run the same command again later.") if passing else Error(f"{cause} {fix}")


def reading(place: epath.Path, work: Callable[[], Result]) -> Result:
    """Tries twice before it reports damage or an outage. A bucket's clients also retry each request."""

    def attempt() -> Result:
        try:
            with orbax_internals.quietly():
                return work()
        except Exception as error:
            if isinstance(error, FileNotFoundError) or orbax_internals.shows_damage(error):
                raise Damaged(orbax_internals.first_line(error)) from error
            fix = "Check its permissions, its disk and the free memory, and try again."
            raise explained(error, place, f"Cannot read {place}", fix) from error

    try:
        return attempt()
    except Outage:
        time.sleep(PAUSE_SECONDS)
    except Damaged:
        pass
    return attempt()


def reading_checkpoint(checkpoint: epath.Path, work: Callable[[], Result]) -> Result:
    try:
        return reading(checkpoint, work)
    except Error:
        if orbax_internals.COMMITTED not in reading(checkpoint, lambda: names_in(checkpoint)):
            raise Pruned(f"{checkpoint} is not there, or was removed while it was read.") from None
        raise


def on_every_host(place: epath.Path, work: Callable[[], Result]) -> Result:
    """If `work` fails on any host, all of them raise an error of one kind."""
    kinds, failure = [Damaged, Pruned, Outage, Error], None
    try:
        result = work()
    except Error as error:
        failure = error
    count = jax.process_count()
    rank = next((rank for rank, kind in enumerate(kinds) if isinstance(failure, kind)), -1)
    (worst,) = hosts.highest(rank * count + count - 1 - jax.process_index())
    if worst < 0:
        return result
    if failure and worst // count == rank:
        raise failure
    raise kinds[worst // count](f"Process {count - 1 - worst % count} could not read {place}.")

"""What `train` says at its end: the run's warnings again, and whether a sweep would call it diverged."""

import contextlib

from gptjax.research.results import Run, read_run
from gptjax.run.warnings import SLOWER
from gptjax.system import console, hosts
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error
from gptjax.system.files import PathLike, as_path


def sum_up(folder: PathLike) -> None:
    """Tells the first warning of each kind, since a long run's have scrolled away."""
    if not (run := hosts.is_first() and _read(folder)):
        return
    firsts = {warning.kind: warning for warning in reversed(run.warnings)}.values()
    if firsts:
        more = f", of {len(run.warnings)} that `gptjax inspect` lists" * (len(firsts) < len(run.warnings))
        told = (f"  {warning.text}" for warning in run.warnings if warning in firsts)
        console.note("\n".join([f"The run's warnings{more}:", *told]))
    if run.status == "diverged":
        console.warn(f"{run.message} Try {SLOWER}, in a new --workdir or with --restart.")


def verdict(folder: PathLike) -> str | None:
    """How the run has diverged, if it has."""
    return run.message if (run := _read(folder)) and run.status == "diverged" else None


def _read(folder: PathLike) -> Run | None:
    """The run is saved by now, and must not look failed because its bucket is slow to answer."""
    with contextlib.suppress(Error, OSError), reaching(folder), console.muted():
        return read_run(as_path(folder))
    return None

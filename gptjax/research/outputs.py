"""Writes a report's files and plots, but never over a file that is not ours."""

from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, write_atomic

_MOST_BYTES = 1 << 26  # That are searched for the mark.


def write_own(path: PathLike, content: bytes, mark: bytes) -> None:
    """`mark` is what every file of this kind holds, and nobody else's would."""
    target = as_path(path)
    if target.exists():
        old = b"-"
        if target.is_file():
            with target.open("rb") as file:
                old = file.read(_MOST_BYTES)
        require(not old or mark in old, f"{target} is not gptjax's own, so it stays as it is. Move it away.")
    write_atomic(target, content)

"""Mends JAX's cache of compiled programs. Left alone, JAX warns of a damaged entry at every start, and keeps it."""

import contextlib
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from gptjax.system import console

_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w+)': (.*)")


def mend_on_warnings() -> None:
    """JAX warns before it compiles anew, so the entry is gone in time to be written again."""
    show = warnings.showwarning

    def showwarning(message: Warning | str, *rest: Any, **more: Any) -> None:
        if not (trouble := _TROUBLE.match(str(message))):
            show(message, *rest, **more)
        elif trouble[1] == "writing":
            console.note(f"A compiled program was not cached ({trouble[3]}).")
        else:
            console.note(f"A cached program does not open, and is compiled again ({trouble[3]}).")
            # The warning has the program's name, but not which of the entries under that name it was.
            for entry in Path(sys.modules["jax"].config.jax_compilation_cache_dir).glob(f"{trouble[2]}-*-cache"):
                with contextlib.suppress(OSError):
                    entry.unlink()

    warnings.showwarning = showwarning

"""When the user began to wait."""

import time

_started: float | None = None


def start() -> None:
    """For a process that runs one command, whose imports then count too."""
    global _started
    _started = time.monotonic()


def began() -> float:
    """On `time.monotonic`: the command's start, or within a program of the user's, now."""
    return _started or time.monotonic()
